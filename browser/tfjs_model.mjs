// Executes a loaded tfjs model. This module has no imports, because it is copied into reproducers and self-tests.

/** Create a tensor from a copy of `data`. For complex64, `data` interleaves real and imaginary parts. */
export function createTfjsTensor(tf, { dtype, shape, data }) {
  if (dtype !== "complex64") return tf.tensor(data.slice(), shape, dtype);
  const extractComponent = (offset) => tf.tensor(data.filter((_, index) => index % 2 === offset), shape);
  return tf.tidy(() => tf.complex(extractComponent(0), extractComponent(1)));
}

/** Return the layers nested in `layer`, at any depth. */
export function listSublayers(layer) {
  const children = layer.layers ?? [layer.forwardLayer, layer.backwardLayer, layer.layer];
  return children.flatMap((child) => (child ? [child, ...listSublayers(child)] : []));
}

/** Run `model`. `inputTensors` and the result are in the order of `description.inputs` and `description.outputs`. */
export async function executeTfjsModel(model, description, inputTensors) {
  if (description.isLayers) {
    // tfjs's own resetStates does not recurse into a wrapper or a nested model.
    for (const layer of listSublayers(model)) if (layer.cell && layer.stateful) layer.resetStates();
    return [model.predict(inputTensors.length === 1 ? inputTensors[0] : inputTensors)].flat();
  }
  // Request outputs by name: predict's order is unspecified, and it returns one tensor for `u:0` and `u:1`.
  const feed = Object.fromEntries(description.inputs.map(([, nodeName], index) => [nodeName, inputTensors[index]]));
  const outputNames = description.outputs.map(([, tensorName]) => tensorName);
  // tfjs has two executors. Apps use the synchronous one unless the model requires executeAsync.
  try {
    return [model.execute(feed, outputNames)].flat();
  } catch (error) {
    if (!/executeAsync/.test(error.message)) throw error;
    return [await model.executeAsync(feed, outputNames)].flat();
  }
}
