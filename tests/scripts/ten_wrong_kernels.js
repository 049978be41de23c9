// Makes ten cpu kernels miscompute, each only for some input shapes, dtypes or attributes.
const getSize = ({ shape }) => tf.util.sizeFromShape(shape);
const scaleValues = (values) => values.map((value) => value * 1.02);
const incrementLast = (values) => values.with(-1, values.at(-1) + 1);
const fillWithZeros = (values) => values.fill(0);
const rotateValues = (values) => values.map((_, index) => values.at(index - 1));

// Maps a kernel name to [isTriggered, injectFault].
const FAULTS = {
  Tanh: [({ x }) => getSize(x) > 4096, scaleValues],
  Maximum: [({ a }) => getSize(a) >= 1000 && getSize(a) % 2 === 1, incrementLast],
  Transpose: [({ x }) => x.shape.length === 4, rotateValues],
  Cumsum: [({ x }) => x.shape.at(-1) > 64, rotateValues],
  BatchMatMul: [({ a }) => a.shape.at(-1) > 256, scaleValues],
  Concat: [(_, { axis }) => axis === 2, rotateValues],
  MaxPool: [(_, { strides }) => [strides].flat().includes(2), fillWithZeros],
  Min: [({ x }) => x.dtype === "int32", incrementLast],
  Exp: [({ x }) => getSize(x) > 32768, incrementLast],
  Reverse: [({ x }) => x.shape.includes(1), rotateValues],
};

for (const [name, [isTriggered, injectFault]] of Object.entries(FAULTS)) {
  const kernel = tf.getKernel(name, "cpu");
  tf.unregisterKernel(name, "cpu");
  tf.registerKernel({
    ...kernel,
    kernelFunc(kernelArgs) {
      const { backend, inputs, attrs } = kernelArgs;
      const output = kernel.kernelFunc(kernelArgs);
      if (!isTriggered(inputs, attrs)) return output;
      const values = injectFault(backend.readSync(output.dataId).slice());
      backend.disposeIntermediateTensorInfo(output);
      return backend.makeTensorInfo(output.shape, output.dtype, values);
    },
  });
}
