// The self-test of a tfjs model, on the app's own tfjs.

import { createTfjsTensor, executeTfjsModel, listSublayers } from "../../browser/tfjs_model.mjs";
import { countGpuCalls, findPassingBackend, getWasmFailureStatus, enqueue, runOnWebGpu } from "./choose.mjs";
import { createError } from "./compare.mjs";

const KINDS = { float32: "float", int32: "integer", bool: "bool", complex64: "complex" };

/** Runs a known-answer test, which detects a broken GPU even if a small sample stays on the CPU. */
async function probeBackend(tf, wait) {
  const values = crypto.getRandomValues(new Uint8Array(4096));
  const negated = tf.tidy(() => tf.neg(Float32Array.from(values)));
  const data = await wait(negated.data()).finally(() => negated.dispose());
  if (values.some((x, i) => data[i] !== -x)) throw new Error("failed its known-answer check");
}

async function startBackend(tf, attempt, description, getModelFile) {
  const { result, wait } = attempt;
  const name = result.backend;
  if (!tf.findBackendFactory(name)) throw createError("unavailable", `tfjs has no ${name} backend`);
  // Only the wasm backend downloads a file. setBackend reports a failure by its value, without the cause.
  if (name === "wasm") attempt.timeoutStatus = getWasmFailureStatus();
  const hasStarted = await wait(tf.setBackend(name)).catch((error) => {
    // While one backend is still starting, tfjs can use no other.
    tf.removeBackend(name);
    throw error;
  });
  if (!hasStarted) {
    throw createError(attempt.timeoutStatus ?? "unavailable", `tfjs could not ${name === "wasm" ? "load its .wasm file" : `start ${name}`}`);
  }
  attempt.timeoutStatus = null;
  const backend = tf.backend();
  attempt.probe = () => probeBackend(tf, wait);
  const gl = backend.gpgpu?.gl;
  if (gl) {
    attempt.device = tf.env().getBool("WEBGL_RENDER_FLOAT32_ENABLED") ? "gpu" : "f16";
    // Reading from a lost context never returns.
    gl.canvas.addEventListener("webglcontextlost", () => attempt.fail("the WebGL context was lost"));
    // Clear any error that the app left pending.
    gl.getError();
  }

  async function run(model, feed) {
    const inputs = description.inputs.map(([key]) => createTfjsTensor(tf, feed.find((x) => x.name === key)));
    let tensors = [];
    const read = () => Promise.all(tensors.map((tensor) => tensor.data()));
    const compute = async () => (tensors = await executeTfjsModel(model, description, inputs));
    try {
      // Draws are counted before the readback, which draws too.
      if (gl) await countGpuCalls(attempt, gl, "drawElements", compute);
      const task = () => (gl ? read() : compute().then(read));
      const data = await (backend.device ? runOnWebGpu(attempt, backend.device, task) : wait(task()));
      if (gl?.getError() || gl?.isContextLost()) attempt.gpuError ??= "WebGL reported an error";
      if (tf.backend() !== backend) attempt.gpuError ??= `tfjs left ${name} for ${tf.getBackend()}`;
      const toEntry = ({ dtype, shape }, i) => [description.outputs[i][0], { kind: KINDS[dtype], shape, data: data[i] }];
      return new Map(tensors.map(toEntry));
    } finally {
      // An output may be one of the model's weights.
      tf.dispose([inputs, tensors.filter(({ id }) => !model.executor?.weightIds.includes(id))]);
    }
  }

  return async () => {
    // tfjs requests "/" for the topology, and "/NAME" for each weight shard.
    const handler = tf.io.browserHTTPRequest("/", { fetchFunc: async (path) => new Response(getModelFile(path.slice(1))) });
    const model = await (description.isLayers ? tf.loadLayersModel(handler) : tf.loadGraphModel(handler));
    const dispose = () => {
      // tfjs frees no layer's states.
      if (description.isLayers) tf.dispose(listSublayers(model).map((layer) => layer.states_));
      model.dispose();
    };
    return { run: (feed) => run(model, feed), dispose };
  };
}

export const chooseBackend = (tf, options = {}) =>
  enqueue(async () => {
    const previousBackend = tf.getBackend();
    const backends = options.backends ?? ["webgpu", "webgl", "wasm", "cpu"];
    let choice;
    try {
      return (choice = await findPassingBackend(backends, options, startBackend.bind(null, tf)));
    } finally {
      if (!choice?.backend && tf.findBackend(previousBackend)) await tf.setBackend(previousBackend);
    }
  });
