// The session for LiteRT.js, on WebAssembly or WebGPU.

import { ClassifiedError, classifyError, getErrorMessage, runKnownAnswerCheck } from "./calls.mjs";
import { installGpuCallCounter } from "./gpu_calls.mjs";
import { watchCopies } from "./litert_dispatches.mjs";
import { selectBuild, importLiteRt, startLiteRt } from "./litert_library.mjs";
import { runSignatures } from "./litert_model.mjs";
import { Stopwatch } from "./stopwatch.mjs";
import { createWebGpuGuard, getDeviceInfo } from "./webgpu_guard.mjs";
import { WireTensor } from "./wire.mjs";

const CANNOT_RESIZE_MESSAGE = "LiteRT.js cannot resize an output";
// The argument comes from formats/litert/error_patterns.py, which the native interpreter's adapter uses too.
const buildErrorRules = ({ lacks: unsupportedPattern, fixTheSize: staticShapeAdvice }) => [
  { pattern: /Custom allocation is too small/, kind: "unsupported", messagePrefix: `${CANNOT_RESIZE_MESSAGE}: ` },
  {
    pattern: /does not match expected ranked tensor type .*\[.*-1/,
    kind: "unsupported",
    messagePrefix: `LiteRT.js refuses a size that varies. ${staticShapeAdvice}: `,
  },
  { pattern: new RegExp(unsupportedPattern, "i"), kind: "unsupported" },
  { pattern: /bad_alloc|Cannot enlarge memory|\(OOM\)/, kind: "out-of-memory" },
];
const PROBE_SHAPE = [64, 64];
const PROBE_SIGNATURES = [{ key: null, inputs: [{ name: "x" }], outputs: [{ name: "y" }] }];

export async function createSession({ libraryDirectory, backend }, reportStage) {
  const getFileUrl = (name) => new URL(`${libraryDirectory}/${name}`, document.baseURI).href;
  const litert = await importLiteRt(getFileUrl);
  const buildName = await selectBuild(litert, backend);
  // The cache saves each frame from fetching and compiling 10 MB. Each instance has its own memory.
  const wasmModule = await parent.compileWasmCached(`${libraryDirectory}/${buildName}.wasm`);
  const runWithLogCheck = await new Promise((resolve, reject) => {
    const instantiateWasm = (imports, onInstance) => WebAssembly.instantiate(wasmModule, imports).then(onInstance, reject);
    startLiteRt(litert, getFileUrl(`${buildName}.js`), { instantiateWasm }).then(resolve, reject);
  });
  return new LiteRtSession(litert, backend, runWithLogCheck, reportStage);
}

/** Return a getter for the number of WebGPU dispatches, excluding layout copies. */
function installComputeDispatchCounter() {
  const getDispatchCount = installGpuCallCounter("webgpu");
  let copyCount = 0;
  watchCopies(() => (copyCount += 1));
  return () => getDispatchCount() - copyCount;
}

class LiteRtSession {
  #model;
  #hasRun = false;
  #stopwatch = new Stopwatch();

  constructor(litert, backend, runWithLogCheck, reportStage) {
    Object.assign(this, { litert, backend, reportStage, runGuarded: runWithLogCheck });
  }

  async start({ probe, version, messages }) {
    this.errorMessages = messages;
    const deviceInfo = { versions: { "@litertjs/core": version } };
    if (this.backend === "webgpu") {
      const device = this.litert.getWebGpuDevice();
      if (!device) throw new ClassifiedError("unavailable", "this browser gave LiteRT.js no WebGPU device");
      const runWithLogCheck = this.runGuarded;
      const runWithDeviceCheck = createWebGpuGuard(device);
      this.runGuarded = (task) => runWithDeviceCheck(() => runWithLogCheck(task));
      this.getGpuCallCount = installComputeDispatchCounter();
      Object.assign(deviceInfo, getDeviceInfo(device));
    }
    this.probeModel = await this.#compileModel(probe.data);
    await this.check({ stage: "start" });
    return deviceInfo;
  }

  async check({ stage = "check" } = {}) {
    const negate = async (data) => {
      const feed = new Map([["x", { data, shape: PROBE_SHAPE }]]);
      return (await this.#runModel(this.probeModel, PROBE_SIGNATURES, feed)).get("y").data;
    };
    const copyOnDevice = async (values) => {
      const initialCallCount = this.getGpuCallCount?.();
      const copiedValues = await negate(await negate(values));
      if (this.getGpuCallCount?.() - initialCallCount === 0) throw new Error("the copy never reached the GPU");
      return copiedValues;
    };
    await runKnownAnswerCheck(copyOnDevice, stage);
  }

  async run({ model: { path, signatures, customOps, hasState }, feeds }) {
    const outputsByStage = {};
    const stopwatch = this.#stopwatch;
    let gpuCallCount;
    try {
      const modelUrl = new URL(`model/${encodeURIComponent(path)}`, document.baseURI);
      this.#model ??= await stopwatch.measure(() => this.#compileModel(modelUrl));
      for (const [stage, feed] of Object.entries(feeds)) {
        await this.reportStage(stage);
        // Reload a stateful model, so that each feed runs from the initial state.
        if (hasState && this.#hasRun) {
          this.#model.delete();
          this.#model = await this.#compileModel(modelUrl);
        }
        this.#hasRun = true;
        const initialCallCount = this.getGpuCallCount?.();
        const inputs = new Map(Object.entries(feed));
        const outputs = await stopwatch.measure(() => this.#runModel(this.#model, signatures, inputs));
        gpuCallCount ??= this.getGpuCallCount ? this.getGpuCallCount() - initialCallCount : null;
        const outputSpecs = signatures.flatMap((signature) => signature.outputs);
        outputsByStage[stage] = Object.fromEntries(
          outputSpecs.map((spec) => [spec.name, toWireTensor(spec, outputs.get(spec.name))]),
        );
      }
    } catch (error) {
      if (customOps.length > 0 && new RegExp(this.errorMessages.lacksACustomOp, "i").test(getErrorMessage(error))) {
        throw new ClassifiedError("unsupported", `LiteRT.js lacks these Flex or custom ops: ${customOps.join(", ")}`);
      }
      throw classifyError(error, buildErrorRules(this.errorMessages));
    }
    await this.check();
    return { outputs: outputsByStage, gpu_calls: gpuCallCount, ...stopwatch.getTimings() };
  }

  #compileModel(modelSource) {
    return this.runGuarded(() => this.litert.loadAndCompile(modelSource, { accelerator: this.backend }));
  }

  #runModel(model, signatures, feed) {
    return this.runGuarded(() => runSignatures(this.litert, model, signatures, feed));
  }
}

function toWireTensor({ name, placeholder: placeholderShape }, { dtype, shape, data }) {
  // LiteRT.js allocates an output's buffer before the run, and reports no error if the run needs another size.
  if (placeholderShape && `${placeholderShape}` === `${shape}`) {
    throw new ClassifiedError("unsupported", `${CANNOT_RESIZE_MESSAGE}, and only a run tells the size of ${name}`);
  }
  return new WireTensor(dtype, shape, data);
}
