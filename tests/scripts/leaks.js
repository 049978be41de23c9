// Makes the cpu Multiply kernel leak two tensors on each call.
const kernel = tf.getKernel("Multiply", "cpu");
tf.unregisterKernel("Multiply", "cpu");
tf.registerKernel({
  ...kernel,
  kernelFunc(kernelArgs) {
    for (const value of [1, 2]) tf.keep(tf.scalar(value));
    return kernel.kernelFunc(kernelArgs);
  },
});
