import { createBlobUrl, compareAndShowVerdict, problem, showUnavailable, unpackFiles } from "./reproducer_page.mjs";
import { selectBuild, importLiteRt, startLiteRt } from "./litert_library.mjs";
import { runSignatures } from "./litert_model.mjs";

const ARRAY_TYPES = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };

/** Load LiteRT.js, and return a function that runs the model. */
async function startRuntime(files) {
  const litert = await importLiteRt((name) => createBlobUrl(files.get(name)));
  const buildName = await selectBuild(litert, problem.backend);
  // loadLiteRt treats a URL as a directory unless it ends in ".js".
  const scriptUrl = `${createBlobUrl(files.get(`${buildName}.js`))}#.js`;
  const runWithLogCheck = await startLiteRt(litert, scriptUrl, { wasmBinary: files.get(`${buildName}.wasm`) });
  if (problem.backend === "webgpu" && !litert.getWebGpuDevice()) throw new Error("no WebGPU here");
  return () => runWithLogCheck(() => runModel(litert, files));
}

async function runModel(litert, files) {
  const { path, signatures } = problem.description;
  const model = await litert.loadAndCompile(new Uint8Array(files.get(path)), { accelerator: problem.backend });
  const feed = new Map();
  for (const [name, { dtype, shape, values }] of Object.entries(problem.inputs)) {
    feed.set(name, { shape, data: ARRAY_TYPES[dtype].from(values, Number) });
  }
  const outputs = [...(await runSignatures(litert, model, signatures, feed))];
  return Object.fromEntries(outputs.map(([name, { shape, data }]) => [name, { shape, values: data }]));
}

await startRuntime(await unpackFiles()).then(compareAndShowVerdict, showUnavailable);
