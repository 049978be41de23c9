// Runs a compiled LiteRT model. This module has no imports, because it is copied into reproducers and self-tests.

/** Return the outputs of all `signatures` by name. `feed` maps input names to `{ data, shape }`. */
export async function runSignatures(litert, model, signatures, feed, environment) {
  const outputsByName = new Map();
  for (const { key, inputs, outputs } of signatures) {
    const inputTensors = inputs.map(({ name }) => new litert.Tensor(feed.get(name).data, feed.get(name).shape, environment));
    // Without a signature, tensor names need not be unique.
    const isPositional = key === null;
    const outputTensors = await (isPositional
      ? model.run(inputTensors)
      : model.signatures[key].run(Object.fromEntries(inputs.map((input, index) => [input.key, inputTensors[index]]))));
    for (const [index, { name, key, scale, zeroPoint }] of outputs.entries()) {
      const tensor = outputTensors[isPositional ? index : key];
      const rawData = await tensor.data();
      const data = scale ? Float32Array.from(rawData, (quantized) => (quantized - zeroPoint) * scale) : rawData;
      outputsByName.set(name, { dtype: scale ? "float32" : tensor.type.dtype, shape: tensor.type.layout.dimensions, data });
    }
    for (const tensor of [...inputTensors, ...Object.values(outputTensors)]) tensor.delete();
  }
  return outputsByName;
}
