// Blocks a Multiply of 2001 elements until the test's server at PORT responds.
for (const backend of ["cpu", "wasm", "webgl"]) {
  const kernel = tf.getKernel("Multiply", backend);
  tf.unregisterKernel("Multiply", backend);
  tf.registerKernel({
    ...kernel,
    kernelFunc(kernelArgs) {
      if (kernelArgs.inputs.a.size === 2001) {
        const request = new XMLHttpRequest();
        request.open("GET", `http://127.0.0.1:PORT/${backend}`, false);
        request.send();
        if (request.responseText === "spin") for (;;);
      }
      return kernel.kernelFunc(kernelArgs);
    },
  });
}
