// Makes Multiply return its first operand at 2,005 elements, once it has run at 2,002.

const hasRunAtSize = new Set();
for (const backendName of ["cpu", "wasm", "webgl"]) {
  const kernel = tf.getKernel("Multiply", backendName);
  if (!kernel) continue;
  tf.unregisterKernel("Multiply", backendName);
  tf.registerKernel({
    ...kernel,
    kernelFunc(args) {
      const size = tf.util.sizeFromShape(args.inputs.a.shape);
      hasRunAtSize.add(size);
      if (size !== 2005 || !hasRunAtSize.has(2002)) return kernel.kernelFunc(args);
      return tf.getKernel("Identity", backendName).kernelFunc({ ...args, inputs: { x: args.inputs.a } });
    },
  });
}
