// Blocks the readback of a tab's first model forever, so that a test can act during the run.
const kernel = tf.getKernel("Multiply", "webgl");
tf.unregisterKernel("Multiply", "webgl");
tf.registerKernel({
  ...kernel,
  kernelFunc(kernelArgs) {
    if (!sessionStorage.hasStalled) tf.backend().read = () => new Promise(() => {});
    sessionStorage.hasStalled = "yes";
    return kernel.kernelFunc(kernelArgs);
  },
});
