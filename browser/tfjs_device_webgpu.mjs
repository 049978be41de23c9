// The device adapter for tfjs's WebGPU backend.

import { createWebGpuGuard, getDeviceInfo } from "./webgpu_guard.mjs";

const WORKGROUP_SIZE = 64;
const COPY_SHADER_SOURCE = `fn main(index: i32) {
  if (index < uniforms.size) { setOutputAtIndex(index, getAByOutputIndex(index)); }
}`;

export function createWebGpuDevice(tf) {
  const backend = tf.backend();

  // tfjs batches its dispatches, and an invalid one is reported only when they are submitted.
  function flushCommands() {
    if (!backend.commandEncoder) return;
    backend.endComputePassEncoder();
    backend.submitQueue();
  }

  return {
    describe: () => getDeviceInfo(backend.device),

    // Uses a custom shader: tf.clone makes no dispatch, and any built-in kernel may be the one under test.
    copyTensor(tensor) {
      const program = {
        variableNames: ["A"],
        outputShape: tensor.shape,
        shaderKey: "knownAnswer",
        size: true,
        workgroupSize: [WORKGROUP_SIZE, 1, 1],
        dispatchLayout: { x: [0] },
        dispatch: [tensor.size / WORKGROUP_SIZE, 1, 1],
        getUserCode: () => COPY_SHADER_SOURCE,
      };
      return tf.engine().makeTensorFromTensorInfo(backend.runWebGPUProgram(program, [tensor], "float32"));
    },

    runGuarded: createWebGpuGuard(backend.device, flushCommands),
  };
}
