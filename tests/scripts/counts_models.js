// Counts the models that this realm has loaded, and corrupts an output depending on that count: one of
// 2001 elements unless the model is the first, and one of 2002 elements only if it is.
const { load } = tf.GraphModel.prototype;
tf.GraphModel.prototype.load = function () {
  globalThis.modelCount = (globalThis.modelCount ?? 0) + 1;
  return load.call(this);
};

const { execute } = tf.GraphModel.prototype;
tf.GraphModel.prototype.execute = function (inputs, names) {
  const [output] = [execute.call(this, inputs, names)].flat();
  const shouldCorrupt = { 2001: globalThis.modelCount > 1, 2002: globalThis.modelCount === 1 }[output.size];
  return shouldCorrupt ? output.add(1) : output;
};

// Use the features that an init script may rely on, both in a page and in Node.
await new Promise((resolve) => setTimeout(resolve));
console.log(tf.wasm.version_wasm, fetch.name, globalThis.document?.URL ?? process.pid);
