// The device adapter for tfjs's cpu and wasm backends.

export function createHostDevice(tf) {
  return {
    describe() {
      if (tf.getBackend() !== "wasm") return {};
      // Read only the flags that initialization has set, because old releases register neither.
      const { WASM_HAS_SIMD_SUPPORT: simd, WASM_HAS_MULTITHREAD_SUPPORT: threads } = tf.env().getFlags();
      return { details: { simd: Boolean(simd), threads: Boolean(threads) } };
    },
    copyTensor: (tensor) => tf.clone(tensor),
    runGuarded: (task) => task(),
  };
}
