// Makes cpu kernels miscompute, throw or hang: always, for some inputs, or after another kernel has run.
const getSize = ({ shape }) => tf.util.sizeFromShape(shape);
const doubleValues = (values) => values.map((value) => value * 2);
const throwError = () => {
  throw new Error("a planted error");
};
const hang = () => {
  for (;;);
};
const executedKernels = new Set();

// Maps a kernel name to [isTriggered, injectFault].
const FAULTS = {
  Sin: [({ x }) => getSize(x) >= 37, doubleValues],
  Cos: [({ x }) => getSize(x) >= 21 && getSize(x) % 2 === 1, doubleValues],
  Atan: [() => true, throwError],
  Tan: [({ x }) => x.dataSync().some((value) => value > 1), throwError],
  Asinh: [() => true, hang],
  Sinh: [() => executedKernels.has("Cosh"), doubleValues],
  Log1p: [() => executedKernels.has("Expm1"), hang],
  Expm1: [() => executedKernels.has("Log1p"), hang],
  Cosh: [() => executedKernels.has("Sinh"), doubleValues],
};

for (const [name, [isTriggered, injectFault]] of Object.entries(FAULTS)) {
  const kernel = tf.getKernel(name, "cpu");
  tf.unregisterKernel(name, "cpu");
  tf.registerKernel({
    ...kernel,
    kernelFunc(kernelArgs) {
      const { backend, inputs } = kernelArgs;
      const output = kernel.kernelFunc(kernelArgs);
      executedKernels.add(name);
      if (!isTriggered(inputs)) return output;
      const values = injectFault(backend.readSync(output.dataId));
      backend.disposeIntermediateTensorInfo(output);
      return backend.makeTensorInfo(output.shape, output.dtype, values);
    },
  });
}
