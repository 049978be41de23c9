// Makes wasm throw on a model with an input named "x". Only the full model has one; no subgraph does.
const { execute } = tf.GraphModel.prototype;
tf.GraphModel.prototype.execute = function (inputs, names) {
  if (tf.getBackend() === "wasm" && "x" in inputs) throw new Error("only the whole model");
  return execute.call(this, inputs, names);
};
