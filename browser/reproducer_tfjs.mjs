import { createBlobUrl, compareAndShowVerdict, problem, showUnavailable, unpackFiles } from "./reproducer_page.mjs";
import { createTfjsTensor, executeTfjsModel } from "./tfjs_model.mjs";

const AsyncFunction = (async () => {}).constructor;

async function startRuntime(files) {
  const listFiles = (suffix) => [...files].filter(([name]) => name.endsWith(suffix));
  for (const [name, bytes] of listFiles(".js")) {
    const script = Object.assign(document.createElement("script"), { src: createBlobUrl(bytes) });
    await new Promise((resolve, reject) => {
      script.onload = resolve;
      script.onerror = () => reject(new Error(`${name} did not load`));
      document.head.append(script);
    });
  }
  const wasmUrls = listFiles(".wasm").map(([name, bytes]) => [name, createBlobUrl(bytes, "application/wasm")]);
  tf.wasm?.setWasmPaths({ "tfjs-backend-wasm-threaded-simd.wasm": "unused", ...Object.fromEntries(wasmUrls) });
  if (problem.initScript) await new AsyncFunction(problem.initScript)();
  for (const [flag, value] of Object.entries(problem.flags)) {
    if (flag in tf.env().flagRegistry) tf.env().set(flag, value);
  }
  if (!(await tf.setBackend(problem.backend))) throw new Error(`no ${problem.backend} backend here`);
}

async function runModel(files) {
  const { description, model: modelJson } = problem;
  const weightGroups = modelJson.weightsManifest ?? [];
  const shards = weightGroups.flatMap((group) => group.paths).map((path) => files.get(path));
  const ioHandler = tf.io.fromMemory({
    ...modelJson,
    weightSpecs: weightGroups.flatMap((group) => group.weights),
    weightData: await new Blob(shards).arrayBuffer(),
  });
  const inputTensors = description.inputs.map(([name]) => {
    const { dtype, shape, values } = problem.inputs[name];
    return createTfjsTensor(tf, { dtype, shape, data: values.map(Number) });
  });
  const model = await (description.isLayers ? tf.loadLayersModel(ioHandler) : tf.loadGraphModel(ioHandler));
  const outputTensors = await executeTfjsModel(model, description, inputTensors);
  const outputs = {};
  for (const [index, tensor] of outputTensors.entries()) {
    const [name] = description.outputs[index];
    outputs[name] = { shape: tensor.shape, values: await tensor.data() };
  }
  return outputs;
}

const files = await unpackFiles();
await startRuntime(files).then(() => compareAndShowVerdict(() => runModel(files)), showUnavailable);
