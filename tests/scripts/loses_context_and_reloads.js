// Loses the WebGL context in a tab's first model, and reloads the page before webglcontextlost is dispatched.
const kernel = tf.getKernel("Multiply", "webgl");
tf.unregisterKernel("Multiply", "webgl");
tf.registerKernel({
  ...kernel,
  kernelFunc(kernelArgs) {
    const result = kernel.kernelFunc(kernelArgs);
    if (!sessionStorage.hasReloaded) {
      sessionStorage.hasReloaded = "yes";
      tf.backend().gpgpu.gl.getExtension("WEBGL_lose_context").loseContext();
      top.location.reload();
    }
    return result;
  },
});
