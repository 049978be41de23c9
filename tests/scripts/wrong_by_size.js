// Makes Multiply add instead: on WebGL from 2741 elements, on the cpu backend at odd sizes.
const TRIGGERS_BY_BACKEND = { webgl: (size) => size >= 2741, cpu: (size) => size % 2 === 1 };

for (const [backend, isTriggered] of Object.entries(TRIGGERS_BY_BACKEND)) {
  const kernel = tf.getKernel("Multiply", backend);
  const addKernel = tf.getKernel("Add", backend);
  tf.unregisterKernel("Multiply", backend);
  tf.registerKernel({
    ...kernel,
    kernelFunc: (kernelArgs) => (isTriggered(kernelArgs.inputs.a.size) ? addKernel : kernel).kernelFunc(kernelArgs),
  });
}
