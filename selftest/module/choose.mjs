// Tests backends in order, with checks that a stale buffer or a broken GPU cannot pass.
// conformance/selftest_bundle/module.py joins its imports, this file and one library's into selftest.mjs.

import { createDownloadError, fetchFile, fetchJson, encodePath } from "./files.mjs";
import { createError, checkOutput } from "./compare.mjs";

const SCOPES = ["validation", "out-of-memory", "internal"];
const ignore = () => {};

/** Resolves a file's name beside `base`, and keeps the query, which may hold an access token. */
const resolveFile = (name, base) => new URL(encodePath(name) + base.search, base);

/**
 * Downloads and verifies the samples and the model. Returns the test, and a function that returns
 * the verified bytes of a model file by name, or of the main file. No library downloads the model.
 * `manifestChecksum` is internal: it binds the page's report to the selftest.json that it describes.
 */
async function downloadTest({ folder, model, manifestChecksum }, timeout) {
  // A blob: URL cannot be a base, but it contains the origin of the worker's creator.
  const appUrl = globalThis.document?.baseURI ?? location.href.replace(/^blob:/, "");
  const base = folder ? new URL(folder, appUrl) : new URL(".", import.meta.url);
  base.pathname = base.pathname.replace(/\/?$/, "/");
  const manifest = await fetchJson(resolveFile("selftest.json", base), manifestChecksum, timeout);
  if (manifest?.selftest !== 1) throw createDownloadError("selftest.json is of another format");
  const hasOutputs = manifest.samples?.length > 0 && manifest.samples.every((sample) => sample?.outputs?.length > 0);
  if (!hasOutputs) throw createDownloadError("selftest.json is damaged: it has no samples, or a sample without outputs");
  const data = await fetchFile(resolveFile("selftest.bin", base), manifest.checksum, timeout);
  const [[mainName]] = manifest.files;
  const modelUrl = model ? new URL(model, appUrl) : resolveFile(`model/${mainName}`, base);
  const modelFiles = {};
  // `./a` and `a` name the same file.
  const normalize = (name) => resolveFile(name, base);
  await Promise.all(manifest.files.map(async ([name, checksum], index) => {
    modelFiles[normalize(name)] = await fetchFile(index ? resolveFile(name, modelUrl) : modelUrl, checksum, timeout);
  }));
  const reviveArray = (_, x) => (x?.view ? new globalThis[x.view](data, x.offset, x.count) : x);
  return [JSON.parse(JSON.stringify(manifest), reviveArray), (name) => new Uint8Array(modelFiles[normalize(name || mainName)])];
}

/** Returns the status of a backend whose WebAssembly did not load: the realm forbids it, or its download failed. */
export function getWasmFailureStatus() {
  try {
    new WebAssembly.Module(Uint8Array.of(0, 97, 115, 109, 1, 0, 0, 0));
    return "download-failed";
  } catch {
    return "unavailable";
  }
}

/** Returns the state of one backend's test: its `result`, and `wait` and `fail`. `timeout` is in milliseconds. */
function createAttempt(backend, timeout) {
  const result = { backend, status: "error", message: "", stage: "start", sample: 0, gpuCalls: null, caveats: [] };
  const attempt = { result, device: "cpu" };
  const failed = new Promise((_, reject) => (attempt.fail = (message, status) => reject(createError(status, message))));
  failed.catch(ignore);
  // Awaits a promise for at most `timeout`. After `fail`, every wait rejects immediately.
  attempt.wait = (promise) => {
    // `timeoutStatus` is set while the library downloads its own files.
    const timer = setTimeout(() => attempt.fail(`gave no answer in ${timeout / 1000} seconds`, attempt.timeoutStatus), timeout);
    return Promise.race([failed, promise]).finally(() => clearTimeout(timer));
  };
  return attempt;
}

/** Runs `task`, and adds its calls of `owner[method]` to `result.gpuCalls`. */
export async function countGpuCalls({ result, wait }, owner, method, task) {
  const original = owner[method];
  result.gpuCalls ??= 0;
  owner[method] = function (...parameters) {
    result.gpuCalls++;
    return original.apply(this, parameters);
  };
  try {
    return await wait(task());
  } finally {
    owner[method] = original;
  }
}

/** Runs `task`, and watches `device` for loss and invalid shaders, for which WebGPU throws nothing. */
export async function runOnWebGpu(attempt, device, task) {
  attempt.device = "gpu";
  let isRunning = true;
  device.lost.then(() => isRunning && attempt.fail("the WebGPU device was lost"));
  SCOPES.forEach((scope) => device.pushErrorScope(scope));
  try {
    return await countGpuCalls(attempt, GPUComputePassEncoder.prototype, "dispatchWorkgroups", task);
  } finally {
    const errors = await attempt.wait(Promise.all(SCOPES.map(() => device.popErrorScope())));
    isRunning = false;
    if (errors.some(Boolean)) attempt.gpuError ??= `WebGPU reported: ${errors.find(Boolean).message}`;
  }
}

/** Throws unless every sample matches twice, with a run on perturbed inputs in between. */
async function runSamples(attempt, test, run) {
  const { result } = attempt;
  let skipReason;
  for (const [index, sample] of test.samples.entries()) {
    const runStage = (stage, feed) => {
      Object.assign(result, { stage, sample: index });
      return run(feed);
    };
    const checkAll = (outputs) => {
      for (const spec of sample.outputs) skipReason = checkOutput(spec, outputs.get(spec.name), attempt.device) ?? skipReason;
      return outputs;
    };
    const first = checkAll(await runStage("run", sample.run));
    const other = await runStage("decoy", sample.decoy);
    // A device that repeats its first output would otherwise match twice.
    for (const { name, rules } of sample.outputs) {
      const [before, after] = [first.get(name).data, other.get(name).data];
      const isSame = before.length === after.length && before.every((x, i) => Object.is(x, after[i]));
      if (isSame && rules[attempt.device].moves) throw createError("mismatch", `${name}: ignores its inputs`);
    }
    checkAll(await runStage("rerun", sample.run));
  }
  result.stage = "check";
  await attempt.probe?.();
  // Matching outputs do not excuse a GPU error, since a stale buffer may have held them.
  if (attempt.gpuError) throw new Error(attempt.gpuError);
  if ((skipReason ??= test.refusals[attempt.device])) throw createError("unjudged", skipReason);
  if (result.gpuCalls === 0) result.caveats.push("the samples stayed on the CPU, so this says nothing of the GPU");
  result.caveats.push(...(test.caveats?.[attempt.device] ?? []));
}

let queue = Promise.resolve();

/** Runs `task` after all earlier tasks, since a library has global state and React calls effects twice. */
export const enqueue = (task) => (queue = queue.then(task, task));

/** Returns the first backend that passes. `start` initializes one, and returns a function that loads the model. */
export async function findPassingBackend(backends, options, start) {
  // setTimeout overflows on a larger value.
  const timeout = Math.min(Math.ceil((options.timeout ?? 60) * 1000), 2e9);
  const [test, getModelFile] = await downloadTest(options, timeout);
  const results = [];
  for (const backend of backends) {
    const attempt = createAttempt(backend, timeout);
    const { result, wait } = attempt;
    results.push(result);
    let loading;
    try {
      const load = await start(attempt, test.model, getModelFile);
      result.stage = "load";
      await runSamples(attempt, test, (await wait((loading = load()))).run);
      result.status = "pass";
      return { backend, results };
    } catch (error) {
      Object.assign(result, { caveats: [], status: error?.status ?? "error", message: `${error?.message ?? error}` });
    } finally {
      // A model that loads after the timeout is disposed too.
      await wait(loading?.then((loaded) => loaded.dispose())).catch(ignore);
    }
  }
  // null is a verdict on the device, which an app may store. An untested backend allows none.
  const untested = results.find(({ status }) => status === "download-failed");
  if (untested) throw Object.assign(createDownloadError(`${untested.backend}: ${untested.message}`), { results });
  return { backend: null, results };
}
