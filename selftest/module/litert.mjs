// The self-test of a LiteRT model, on the app's own LiteRT.js.

import { watchCopies } from "../../browser/litert_dispatches.mjs";
import { runSignatures } from "../../browser/litert_model.mjs";
import { findPassingBackend, enqueue, runOnWebGpu } from "./choose.mjs";
import { createError } from "./compare.mjs";

function startBackend(litert, compileOptions, attempt, { signatures, hasState }, getModelFile) {
  const { result } = attempt;
  const { backend } = result;
  const environment = compileOptions?.environment ?? litert.getDefaultEnvironment();
  const device = backend === "webgpu" && environment.webGpuDevice;
  if (!device && backend !== "wasm") throw createError("unavailable", `LiteRT.js has no ${backend} here`);

  function runGuarded(task) {
    if (!device) return attempt.wait(task());
    const stopWatching = watchCopies(() => result.gpuCalls--);
    return runOnWebGpu(attempt, device, task).finally(stopWatching);
  }

  let model, hasRun;
  async function compile() {
    const { gpuCalls } = result;
    const options = { ...compileOptions, accelerator: backend, environment };
    model = await runGuarded(() => litert.loadAndCompile(getModelFile(), options));
    // Dispatches that lay out the weights do not count as work on the sample.
    if (device) result.gpuCalls = gpuCalls ?? 0;
  }

  async function run(feed) {
    // Recompile, so that output feed runs on the model's initial state.
    if (hasState && hasRun) {
      model.delete();
      await compile();
    }
    hasRun = true;
    const inputsByName = new Map(feed.map((input) => [input.name, input]));
    const outputs = await runGuarded(() => runSignatures(litert, model, signatures, inputsByName, environment));
    for (const output of outputs.values()) output.kind = output.dtype === "float32" ? "float" : "integer";
    return outputs;
  }

  return () => compile().then(() => ({ run, dispose: () => model.delete() }));
}

export function chooseBackend(litert, options = {}) {
  const start = (...parameters) => startBackend(litert, options.compileOptions, ...parameters);
  return enqueue(async () => {
    // This throws unless the app's loadLiteRt has succeeded, which is no verdict on any backend.
    litert.getDefaultEnvironment();
    return findPassingBackend(options.backends ?? ["webgpu", "wasm"], options, start);
  });
}
