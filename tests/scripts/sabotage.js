// Injects a fault into WebGL's Multiply if the output's first dimension is a key of FAULTS. Other models are unaffected.
const kernel = tf.getKernel("Multiply", "webgl");
const outputHistory = [];
const FAULTS = {
  2001: () => {
    for (;;);
  },
  2002: () => tf.backend().gpgpu.gl.getExtension("WEBGL_lose_context").loseContext(),
  2003: () => {
    tf.backend().read = () => new Promise(() => {});
  },
  2004: () => {
    tf.backend().gpgpu.gl.drawElements = () => {};
  },
  2005: () => {
    // Switch after the kernel returns, because a switch inside it would only throw.
    queueMicrotask(() => tf.setBackend("cpu"));
  },
  // Always return the first output.
  2006: (output) => replayOutput(output, () => outputHistory[0]),
  // Return the previous output.
  2007: (output) => replayOutput(output, () => outputHistory.at(-2) ?? outputHistory[0]),
};

function replayOutput(output, selectValues) {
  outputHistory.push(tf.backend().readSync(output.dataId).slice());
  return tf.backend().makeTensorInfo(output.shape, output.dtype, selectValues());
}

if (kernel) {
  tf.unregisterKernel("Multiply", "webgl");
  tf.registerKernel({
    ...kernel,
    kernelFunc(kernelArgs) {
      const output = kernel.kernelFunc(kernelArgs);
      return FAULTS[output.shape[0]]?.(output) ?? output;
    },
  });
}
