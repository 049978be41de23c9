// The session that starts one tfjs backend, checks it and runs one model. Shared by the browser and Node.

import { ClassifiedError, classifyError, DeviceReportedError, getErrorMessage, runKnownAnswerCheck } from "./calls.mjs";
import { Stopwatch } from "./stopwatch.mjs";
import { createTfjsTensor, executeTfjsModel } from "./tfjs_model.mjs";
import { getArrayType, WireTensor } from "./wire.mjs";

const AsyncFunction = (async () => {}).constructor;
const UNSUPPORTED_PATTERN = new RegExp(
  [
    "Kernel '.*' not registered",
    "Unknown (op|layer|activation|initializer|regularizer)",
    "Custom op .* is not registered",
    "not (yet )?(supported|implemented)",
    "does not (yet )?support",
    "Unsupported ",
  ].join("|"),
  "i",
);
const ERROR_RULES = [
  { pattern: UNSUPPORTED_PATTERN, kind: "unsupported" },
  // Some kernels reject a dtype or a layout by naming the one that they support.
  { pattern: /only \w+ (input is|dataFormat) supported/i, kind: "unsupported", formerStatus: "error" },
];

export class TfjsSession {
  #model;
  #stopwatch = new Stopwatch();

  constructor({ tf, loadModel, reportStage, createDevice, getGpuCallCount = null, versions = {}, executeModel = executeTfjsModel }) {
    Object.assign(this, { tf, loadModel, reportStage, createDevice, getGpuCallCount, versions, executeModel });
  }

  async start({ backend, flags, initScript }) {
    const { tf } = this;
    if (initScript !== null) await this.#runInitScript(initScript);
    this.#setFlags(flags);
    // setBackend reports failure only through its return value; getBackend() still names the backend.
    if (!tf.findBackendFactory(backend) || (await tf.setBackend(backend)) !== true) {
      throw new ClassifiedError("unavailable", `tfjs ${tf.version_core} could not start a ${backend} backend`);
    }
    this.backend = tf.backend();
    this.backendName = backend;
    this.device = this.createDevice(tf);
    await this.check({ stage: "start" });
    return { ...this.device.describe(), versions: { tfjs: tf.version_core, ...this.versions } };
  }

  async check({ stage = "check" } = {}) {
    const copyOnDevice = async (values) => {
      const sourceTensor = this.tf.tensor1d(values);
      const copiedTensor = this.device.copyTensor(sourceTensor);
      const copiedValues = await copiedTensor.data();
      this.tf.dispose([sourceTensor, copiedTensor]);
      return copiedValues;
    };
    await runKnownAnswerCheck((values) => this.#runGuarded(() => copyOnDevice(values)), stage);
  }

  async run({ model: description, feeds }) {
    let execution;
    try {
      execution = await this.#runFeeds(description, feeds);
    } catch (error) {
      throw classifyError(error, ERROR_RULES);
    }
    await this.check();
    return execution;
  }

  /** Run `task`, and throw if the device reports an error or tfjs switches to another backend. */
  async #runGuarded(task) {
    const result = await this.device.runGuarded(task);
    if (this.tf.backend() !== this.backend) {
      throw new Error(`tfjs left ${this.backendName} for its ${this.tf.getBackend()} backend`);
    }
    return result;
  }

  async #runFeeds(description, feeds) {
    const outputsByStage = {};
    const stopwatch = this.#stopwatch;
    const model = (this.#model ??= await stopwatch.measure(() => this.loadModel(description)));
    let firstRun;
    let leakedTensorCount;
    for (const [stage, feed] of Object.entries(feeds)) {
      await this.reportStage(stage);
      const initialTensorCount = this.tf.engine().state.numTensors;
      let currentRun;
      try {
        currentRun = await stopwatch.measure(() => this.#runGuarded(() => this.#runFeed(model, description, feed)));
      } catch (error) {
        if (firstRun || !(error instanceof DeviceReportedError)) throw error;
        const { outputs, gpuCallCount } = error.result;
        return { outputs: { [stage]: outputs }, gpu_calls: gpuCallCount, objection: error.message };
      }
      // Skip the first run, which may allocate tensors that the model retains, such as lookup tables.
      if (firstRun) leakedTensorCount = Math.max(0, this.tf.engine().state.numTensors - initialTensorCount);
      outputsByStage[stage] = currentRun.outputs;
      firstRun ??= currentRun;
    }
    return {
      outputs: outputsByStage,
      gpu_calls: firstRun.gpuCallCount,
      ...stopwatch.getTimings(),
      leaked_tensors: leakedTensorCount,
      evidence: firstRun.evidence,
    };
  }

  async #runFeed(model, description, feed) {
    const inputTensors = description.inputs.map(([name]) => createTfjsTensor(this.tf, feed[name]));
    const initialCallCount = this.getGpuCallCount?.();
    const stopRecordingTextures = this.device.recordTextures?.();
    const outputTensors = await this.executeModel(model, description, inputTensors, feed);
    const evidence = stopRecordingTextures ? { textures: stopRecordingTextures() } : {};
    // Count before the readback, which also makes draw calls.
    const gpuCallCount = this.getGpuCallCount ? this.getGpuCallCount() - initialCallCount : null;
    const outputEntries = [];
    for (const [index, [name]] of description.outputs.entries()) {
      outputEntries.push([name, await toWireTensor(outputTensors[index])]);
    }
    // An output may be one of the model's weights, which the next feed needs.
    const weightIds = new Set(model.executor?.weightIds);
    this.tf.dispose([...inputTensors, ...outputTensors.filter((tensor) => !weightIds.has(tensor.id))]);
    return { outputs: Object.fromEntries(outputEntries), gpuCallCount, evidence };
  }

  async #runInitScript(source) {
    let initFunction;
    try {
      initFunction = new AsyncFunction(source);
    } catch (error) {
      throw new ClassifiedError("usage", `--init-script is not a valid script: ${getErrorMessage(error)}`);
    }
    await this.reportStage("init-script");
    try {
      await initFunction();
    } catch (error) {
      throw new Error(`the init script threw: ${getErrorMessage(error)}`);
    }
    await this.reportStage("start");
  }

  #setFlags(flags) {
    const environment = this.tf.env();
    const registeredFlags = Object.keys(environment.flagRegistry);
    const startedBackends = Object.keys(this.tf.engine().registry);
    if (startedBackends.length > 0 && Object.keys(flags).length > 0) {
      const message = `--init-script started the ${startedBackends[0]} backend, so flags would be ignored`;
      throw new ClassifiedError("usage", message);
    }
    for (const [name, value] of Object.entries(flags)) {
      if (!registeredFlags.includes(name)) {
        const similarFlags = registeredFlags.filter((flag) => flag.slice(0, 5) === name.slice(0, 5).toUpperCase());
        const choices = (similarFlags.length > 0 ? similarFlags : registeredFlags).join(", ");
        throw new ClassifiedError("usage", `tfjs has no flag ${name}. It has ${choices}.`);
      }
      // environment.setFlags would accept any name, and would discard the flags that are already set.
      environment.set(name, value);
    }
  }
}

/** Read `tensor` back. Values that its dtype cannot represent are returned as float64. */
async function toWireTensor(tensor) {
  const { dtype, shape } = tensor;
  const data = await tensor.data();
  const expectedLength = tensor.size * (dtype === "complex64" ? 2 : 1);
  if (data.length !== expectedLength || !shape.every((size) => size >= 0)) {
    throw new Error(`tfjs gave ${data.length} values for an output of shape [${shape}]`);
  }
  if (dtype === "string") return new WireTensor(dtype, shape, data);
  const ArrayType = getArrayType(dtype);
  const castData = data instanceof ArrayType ? data : ArrayType.from(data);
  // A kernel can leave fractions in an int32 tensor. An app would see them, so the cast must not hide them.
  const isCastLossless =
    dtype === "bool"
      ? data.every((value) => value === 0 || value === 1)
      : castData === data || ArrayType === Float32Array || data.every((value, index) => value === castData[index]);
  if (isCastLossless) return new WireTensor(dtype, shape, castData);
  return new WireTensor("float64", shape, Float64Array.from(data));
}
