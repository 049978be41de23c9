// Runs a tfjs model with a random rounding error in each kernel. conformance/compare/error_model.py has the amplitudes.

import { executeTfjsModel } from "../browser/tfjs_model.mjs";

const MIN_TERM_COUNT = 16;
const SIGNIFICAND_BITS = 24;

/** Return a value in [-1, 1) that depends only on the 32-bit integers `key` and `salt`. */
function hashToUniform(key, salt) {
  let hash = Math.imul(key ^ salt, 0x9e3779b1);
  hash = Math.imul(hash ^ (hash >>> 15), 0x85ebca6b);
  return Math.imul(hash ^ (hash >>> 13), 0xc2b2ae35) / 2 ** 31;
}

const readBits = (tensor) => new Int32Array(Float32Array.from(tensor.dataSync()).buffer);

/** Return a copy of `tensor` with errors that are equal for equal values, except where `isExact(bits, index)`. */
function perturbTensor(tf, tensor, salt, { absolute = 0, relative, quadratic = 0, bias = 0 }, isExact) {
  const bits = readBits(tensor);
  const values = new Float32Array(bits.buffer);
  for (let index = 0; index < values.length; index++) {
    if (isExact?.(bits[index], index)) continue;
    const magnitude = Math.abs(values[index]);
    const amplitude = absolute + magnitude * (relative + quadratic * magnitude);
    const perturbed = Math.fround(values[index] + bias + amplitude * hashToUniform(bits[index], salt));
    if (Number.isFinite(perturbed)) values[index] = perturbed;
  }
  return tf.tensor(values, tensor.shape);
}

/** Return the absolute error that the rounding of coordinates gives an interpolation of `image`. */
function computeCoordinateError({ coordinate }, image) {
  const peak = image.dataSync().reduce((maximum, value) => Math.max(maximum, Math.abs(value)), 0);
  return coordinate * Math.max(...image.shape) * peak;
}

/** Return the relative error of a sum, which grows with the root of its number of terms. */
function computeSumError({ summation, factor_count: factorCount }, operands, result) {
  const size = operands.slice(0, factorCount || 1).reduce((product, operand) => product * operand.size, 1);
  const termCount = factorCount ? (size / Math.max(result.size, 1)) ** (1 / factorCount) : size;
  return summation * Math.sqrt(Math.max(termCount, MIN_TERM_COUNT));
}

function createNoisyKernelRunner(tf, runKernel, { kinds, amplitudes, storageError, exactBitCount }, seed) {
  const isFloat = (tensor) => tensor?.dtype === "float32";
  const lowBitMask = 2 ** (SIGNIFICAND_BITS - exactBitCount) - 1;
  const hasFewBits = (bits) => !(bits & lowBitMask);
  let callCount = 0;
  const createSalt = () => hashToUniform(seed, ++callCount) * 2 ** 31;

  /** Return a test of whether an element of the elementwise `result` is exact. */
  function createExactnessTest(operands, result) {
    const fullSizeBits = operands.filter(({ size }) => size === result.size).map(readBits);
    return (bits, index) => hasFewBits(bits) && fullSizeBits.every((operandBits) => hasFewBits(operandBits[index]));
  }

  return (name, inputs, attributes) => {
    const errors = { ...amplitudes[kinds[name.toLowerCase().replaceAll("_", "")] ?? "OPAQUE"] };
    const keys = Object.keys(inputs).filter((key) => isFloat(inputs[key]));
    if (!errors.relative || keys.length === 0) return runKernel(name, inputs, attributes);
    const floatOperands = keys.map((key) => inputs[key]);
    if (errors.summation) {
      const result = runKernel(name, inputs, attributes);
      if (!isFloat(result) || [result, floatOperands[0]].every((tensor) => readBits(tensor).every(hasFewBits))) return result;
      const sumError = computeSumError(errors, floatOperands, result);
      errors.operand += sumError;
      errors.relative += sumError;
      result.dispose();
    }
    if (errors.coordinate) errors.absolute = computeCoordinateError(errors, floatOperands[0]);
    errors.bias *= hashToUniform(seed, 0);
    const isElementwise = errors.can_be_exact && !errors.summation;
    const operands = Array.isArray(inputs) ? [...inputs] : { ...inputs };
    const temporaries = [];
    for (const key of keys) {
      // The other operands are usually weights, which only a 16-bit texture rounds.
      const relative = key === keys[0] ? errors.operand : storageError;
      if (!relative) continue;
      const isExact = isElementwise || key !== keys[0] ? hasFewBits : null;
      operands[key] = perturbTensor(tf, inputs[key], createSalt(), { relative }, isExact);
      temporaries.push(operands[key]);
    }
    const results = runKernel(name, operands, attributes);
    const noisyResults = [results].flat().map((result) => {
      if (!isFloat(result)) return result;
      temporaries.push(result);
      return perturbTensor(tf, result, createSalt(), errors, isElementwise ? createExactnessTest(floatOperands, result) : null);
    });
    tf.dispose(temporaries);
    return Array.isArray(results) ? noisyResults : noisyResults[0];
  };
}

/** Like executeTfjsModel, but with the errors of `description.errorModel`, if it has one. */
export async function executeWithRoundingErrors(tf, model, description, inputTensors, feed) {
  const { errorModel } = description;
  if (!errorModel) return executeTfjsModel(model, description, inputTensors);
  const engine = tf.engine();
  const [seed] = new Int32Array(Float32Array.from(feed[errorModel.seedInput].data).buffer);
  engine.runKernel = createNoisyKernelRunner(tf, engine.runKernel.bind(engine), errorModel, seed);
  try {
    return await executeTfjsModel(model, description, inputTensors);
  } finally {
    delete engine.runKernel;
  }
}
