// The session for onnxruntime-web, on WebAssembly or WebGPU.

import { ClassifiedError, classifyError, runKnownAnswerCheck } from "./calls.mjs";
import { installGpuCallCounter } from "./gpu_calls.mjs";
import { Stopwatch } from "./stopwatch.mjs";
import { createWebGpuGuard, getDeviceInfo } from "./webgpu_guard.mjs";
import { getArrayType, WireTensor } from "./wire.mjs";

// These rules give each message the same status as conformance/formats/onnx/adapter.py does.
const ERROR_RULES = [
  {
    pattern: /requires f16 but the device does not support it/,
    kind: "lacks-feature",
    formerStatus: "error",
    messagePrefix: "this device lacks shader-f16, which the model needs (--browser firefox has it): ",
  },
  {
    pattern: /NOT_IMPLEMENTED|Could not find an implementation|No Op registered|is not a registered function/,
    kind: "unsupported",
  },
  // On WebGPU, a node without a kernel is first reported as a node without an execution provider.
  {
    pattern: /Provider type for .* is not set|Type Error: Type '.*' of input/,
    kind: "unsupported",
    formerStatus: "error",
  },
  // Code 9 is NOT_IMPLEMENTED. With any other code, "unsupported" refers to an argument or a file format.
  {
    pattern: /ERROR_CODE: (?!9,).*(not (a )?(supported|registered)|unsupported)/is,
    kind: "error",
    formerStatus: "unsupported",
  },
  { pattern: /not (a )?(supported|registered)|unsupported/i, kind: "unsupported" },
  { pattern: /ERROR_CODE: 9,(?!.*MLDataType)/, kind: "unsupported", formerStatus: "error" },
  { pattern: /failed to allocate (memory|a buffer)|bad_alloc/i, kind: "out-of-memory" },
];
const PROBE_DIMENSION = 64;

export async function createSession({ libraryDirectory, backend, binary: wasmFileName }, reportStage) {
  const getGpuCallCount = installGpuCallCounter(backend);
  const ort = await import(`./${libraryDirectory}/ort.${backend}.min.mjs`);
  await injectCachedWasmModule(ort, `${libraryDirectory}/${wasmFileName}`);
  return new OrtSession(ort, backend, getGpuCallCount, reportStage);
}

/** Save each frame from fetching and compiling tens of megabytes. Each instance has its own memory. */
async function injectCachedWasmModule(ort, wasmUrl) {
  const module = await parent.compileWasmCached(wasmUrl);
  // onnxruntime accepts bytes but not a compiled module, so pass placeholder bytes and intercept their instantiation.
  ort.env.wasm.wasmBinary = new Uint8Array(1);
  const { instantiate } = WebAssembly;
  WebAssembly.instantiate = async (_, imports) => {
    WebAssembly.instantiate = instantiate;
    return { module, instance: await instantiate(module, imports) };
  };
}

class OrtSession {
  #modelSession;
  #stopwatch = new Stopwatch();

  constructor(ort, backend, getGpuCallCount, reportStage) {
    Object.assign(this, { ort, backend, getGpuCallCount, reportStage, runGuarded: (task) => task() });
  }

  async start({ probe, sessionOptions }) {
    this.sessionOptions = sessionOptions;
    // Never released, because onnxruntime destroys the device with its last session.
    this.probeSession = await this.#createInferenceSession(probe.data);
    const deviceInfo = { versions: { "onnxruntime-web": this.ort.env.versions.web } };
    if (this.backend === "webgpu") {
      const device = await this.ort.env.webgpu.device;
      this.runGuarded = createWebGpuGuard(device);
      Object.assign(deviceInfo, getDeviceInfo(device));
    }
    await this.check({ stage: "start" });
    return deviceInfo;
  }

  async check({ stage = "check" } = {}) {
    const negate = async (data) => {
      const x = new this.ort.Tensor("float32", data, [PROBE_DIMENSION, PROBE_DIMENSION]);
      return (await this.probeSession.run({ x })).y.data;
    };
    const copyOnDevice = async (values) => {
      const initialCallCount = this.getGpuCallCount?.();
      const copiedValues = await negate(await negate(values));
      if (this.getGpuCallCount?.() - initialCallCount === 0) throw new Error("the copy never reached the GPU");
      return copiedValues;
    };
    await runKnownAnswerCheck((values) => this.runGuarded(() => copyOnDevice(values)), stage);
  }

  async run({ model, feeds }) {
    const outputsByStage = {};
    const stopwatch = this.#stopwatch;
    let gpuCallCount;
    try {
      const externalData = model.externalData.map((path) => ({ path, data: getModelFileUrl(path) }));
      const loadModel = () => this.#createInferenceSession(getModelFileUrl(model.path), { externalData });
      const session = (this.#modelSession ??= await stopwatch.measure(() => this.runGuarded(loadModel)));
      for (const [stage, feed] of Object.entries(feeds)) {
        await this.reportStage(stage);
        const initialCallCount = this.getGpuCallCount?.();
        const runFeed = () => session.run(mapValues(feed, (tensor) => this.#toOrtTensor(tensor)), model.outputs);
        const outputTensors = await stopwatch.measure(() => this.runGuarded(runFeed));
        gpuCallCount ??= this.getGpuCallCount ? this.getGpuCallCount() - initialCallCount : null;
        outputsByStage[stage] = mapValues(outputTensors, toWireTensor);
      }
    } catch (error) {
      throw classifyError(error, ERROR_RULES);
    }
    await this.check();
    return { outputs: outputsByStage, gpu_calls: gpuCallCount, ...stopwatch.getTimings() };
  }

  #createInferenceSession(modelSource, extraOptions = {}) {
    const options = { executionProviders: [this.backend], ...this.sessionOptions, ...extraOptions };
    return this.ort.InferenceSession.create(modelSource, options);
  }

  #toOrtTensor({ dtype, shape, data }) {
    return new this.ort.Tensor(dtype, data, shape);
  }
}

function toWireTensor({ type, dims, data }) {
  if (type !== "string" && !getArrayType(type)) {
    throw new ClassifiedError("unsupported", `outputs of ${type} are not supported`);
  }
  return new WireTensor(type, [...dims], data);
}

function getModelFileUrl(path) {
  return new URL(`model/${encodeURIComponent(path)}`, document.baseURI).href;
}

function mapValues(object, transform) {
  return Object.fromEntries(Object.entries(object).map(([key, value]) => [key, transform(value)]));
}
