// Makes wasm's matrix product 1% too large, which is within the tolerance for 8-bit weights.
const kernel = tf.getKernel("BatchMatMul", "wasm");
if (kernel) {
  const originalKernelFunc = kernel.kernelFunc;
  kernel.kernelFunc = (kernelArgs) => {
    const product = originalKernelFunc(kernelArgs);
    kernelArgs.backend.typedArrayFromHeap(product).forEach((value, index, values) => (values[index] = 1.01 * value));
    return product;
  };
}
