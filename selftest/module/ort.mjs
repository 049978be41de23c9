// The self-test of an ONNX model, on the app's own onnxruntime-web.

import { findPassingBackend, getWasmFailureStatus, enqueue, runOnWebGpu } from "./choose.mjs";
import { createError } from "./compare.mjs";

// onnxruntime-web says "no available backend found" whatever the cause, and appends the cause.
const MISSING_FEATURE = /backend not found|not supported in (the )?current environment|Failed to get GPU adapter|requires f16 but/;
// A truncated .mjs file raises a SyntaxError, or lacks the factory function that it should export.
const WASM_FAILURE = /no available backend found.*(SyntaxError|TypeError: [\w$]+ is not a function|fetch|import|initWasm|CompileError|Aborted|Event]|timeout|NetworkError|Load failed)/is;

// After one failed start, later ones report only that a "previous call" failed.
let startError;

function rethrow(error) {
  const message = `${error?.message ?? error}`;
  if (startError && /previous call/.test(message)) throw startError;
  if (MISSING_FEATURE.test(message)) {
    const missingFeature = createError("unavailable", message);
    if (/WebAssembly/.test(message)) startError = missingFeature;
    throw missingFeature;
  }
  throw WASM_FAILURE.test(message) ? (startError = createError(getWasmFailureStatus(), message)) : error;
}

function decodeFloat16(bits) {
  const exponent = (bits >> 10) & 31;
  const fraction = (bits & 1023) / 1024;
  const size = exponent === 31 ? (fraction ? NaN : Infinity) : 2 ** ((exponent || 1) - 15) * (fraction + !!exponent);
  return bits >> 15 ? -size : size;
}

async function readTensor(tensor) {
  const { type, dims } = tensor;
  const data = await tensor.getData();
  tensor.dispose();
  // float16 comes as its bits in a browser without Float16Array.
  const areBits = type === "float16" && data instanceof Uint16Array;
  const kind = /^u?int/.test(type) ? "integer" : type.replace(/\d+/, "");
  return { kind, shape: dims, data: areBits ? Float32Array.from(data, decodeFloat16) : data };
}

/** Returns `appOptions` with one provider, so that onnxruntime throws where it would fall back. */
function getSessionOptions(appOptions, backend) {
  const provider = appOptions?.executionProviders?.find((entry) => (entry.name ?? entry) === backend) ?? backend;
  const options = { ...appOptions, executionProviders: [provider] };
  if (backend === "wasm") {
    // These need GPU buffers, so they cannot apply to an app's fallback.
    delete options.enableGraphCapture;
    delete options.preferredOutputLocation;
  }
  return options;
}

/** Writes an input to its GPU buffer. A captured graph replays on the buffers of its first run. */
function uploadInput(ort, device, buffers, { name, dtype, shape, data }) {
  const bytes = new Uint8Array(Math.ceil(data.byteLength / 16) * 16 || 16);
  bytes.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
  const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  if (!buffers.has(name)) buffers.set(name, device.createBuffer({ size: bytes.length, usage }));
  device.queue.writeBuffer(buffers.get(name), 0, bytes);
  return ort.Tensor.fromGpuBuffer(buffers.get(name), { dataType: dtype, dims: shape });
}

async function loadModel(ort, appOptions, attempt, description, getModelFile) {
  const { backend, caveats } = attempt.result;
  const options = getSessionOptions(appOptions, backend);
  const buffers = new Map();
  let session, device, capturedShapes;

  async function createSession() {
    attempt.timeoutStatus = "download-failed";
    // A copy, since the proxy worker takes ownership of the buffer.
    session = await ort.InferenceSession.create(getModelFile().slice(), {
      ...options,
      // onnxruntime-web reads this only after it has downloaded and started its WebAssembly.
      get externalData() {
        attempt.timeoutStatus = null;
        return description.externalData.map((path) => ({ path, data: getModelFile(path) }));
      },
    }).catch(rethrow);
    if (backend !== "webgpu") return;
    // The JSEP build ignores the provider's device, and is the one that makes its own read-only.
    const isJsep = Object.getOwnPropertyDescriptor(ort.env.webgpu, "device")?.writable === false;
    device = (!isJsep && options.executionProviders[0].device) || (await ort.env.webgpu.device);
  }

  async function dispose() {
    await session.release();
    buffers.forEach((buffer) => buffer.destroy());
    buffers.clear();
  }

  async function run(feed) {
    const isCaptured = device && options.enableGraphCapture;
    const shapes = feed.map(({ shape }) => shape).join(";");
    // A captured graph is valid for one set of shapes.
    if (isCaptured && (capturedShapes ?? shapes) !== shapes) await attempt.wait(dispose().then(createSession));
    capturedShapes = shapes;
    const createTensor = (input) =>
      isCaptured ? uploadInput(ort, device, buffers, input) : new ort.Tensor(input.dtype, input.data.slice(), input.shape);
    const task = async () => {
      const outputs = new Map();
      const tensors = await session.run(Object.fromEntries(feed.map((input) => [input.name, createTensor(input)]))).catch(rethrow);
      for (const [name, tensor] of Object.entries(tensors)) outputs.set(name, await readTensor(tensor));
      return outputs;
    };
    return device ? runOnWebGpu(attempt, device, task) : attempt.wait(task());
  }

  await createSession();
  if (backend === "webgpu" && !device) {
    attempt.device = "gpu";
    caveats.push("the GPU device is in the worker of env.wasm.proxy, so GPU work, WebGPU errors and device loss were not checked");
  }
  return { run, dispose };
}

export function chooseBackend(ort, options = {}) {
  const start = (...parameters) => () => loadModel(ort, options.sessionOptions, ...parameters);
  return enqueue(() => findPassingBackend(options.backends ?? ["webgpu", "wasm"], options, start));
}
