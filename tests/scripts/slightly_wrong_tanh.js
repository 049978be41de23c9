// Gives Tanh a relative error of 2e-5: far above rounding error, but within a tolerance that ignores measured noise.
tf.unregisterKernel("Tanh", "cpu");
tf.registerKernel({
  kernelName: "Tanh",
  backendName: "cpu",
  kernelFunc({ backend, inputs: { x } }) {
    const values = backend.readSync(x.dataId).map((value) => Math.tanh(value) * 1.00002);
    return backend.makeTensorInfo(x.shape, "float32", values);
  },
});
