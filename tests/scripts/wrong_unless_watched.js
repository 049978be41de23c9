// Simulates a fault in a fused kernel: it occurs only if the graph has Abs and Neg, and abs:0 is not an output.
const { execute } = tf.GraphModel.prototype;
tf.GraphModel.prototype.execute = function (inputs, names) {
  const outputs = execute.call(this, inputs, names);
  const ops = Object.values(this.executor.graph.nodes).map((node) => node.op);
  const isFused = ops.includes("Abs") && ops.includes("Neg") && !names.includes("abs:0");
  return isFused && tf.getBackend() === "wasm" ? [outputs].flat().map((output) => output.add(1)) : outputs;
};
