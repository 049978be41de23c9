import { createBlobUrl, compareAndShowVerdict, problem, showUnavailable, unpackFiles } from "./reproducer_page.mjs";

async function startRuntime(files) {
  const findFile = (namePattern) => [...files].find(([name]) => namePattern.test(name))[1];
  const ort = await import(createBlobUrl(findFile(/^ort\..*\.mjs$/)));
  ort.env.wasm.numThreads = 1;
  ort.env.wasm.wasmPaths = {
    mjs: createBlobUrl(findFile(/^ort-wasm.*\.mjs$/)),
    wasm: createBlobUrl(findFile(/\.wasm$/), "application/wasm"),
  };
  if (problem.backend === "webgpu" && !(await navigator.gpu?.requestAdapter())) {
    throw new Error("no WebGPU here");
  }
  return ort;
}

async function runModel(ort, files) {
  const options = { executionProviders: [problem.backend] };
  const session = await ort.InferenceSession.create(files.get("model.onnx"), options);
  const feed = {};
  for (const [name, { dtype, shape, values }] of Object.entries(problem.inputs)) {
    feed[name] = new ort.Tensor(dtype, values.map(dtype.endsWith("int64") ? BigInt : Number), shape);
  }
  const outputs = Object.entries(await session.run(feed));
  return Object.fromEntries(outputs.map(([name, { dims, data }]) => [name, { shape: dims, values: data }]));
}

const files = await unpackFiles();
await startRuntime(files).then((ort) => compareAndShowVerdict(() => runModel(ort, files)), showUnavailable);
