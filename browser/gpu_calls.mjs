// Counts draw and dispatch calls. Small ops and folded constants never reach the GPU.

const GPU_METHODS_BY_BACKEND = {
  webgl: [
    ["WebGLRenderingContext", ["drawElements", "drawArrays"]],
    ["WebGL2RenderingContext", ["drawElements", "drawArrays"]],
  ],
  webgpu: [["GPUComputePassEncoder", ["dispatchWorkgroups", "dispatchWorkgroupsIndirect"]]],
};

/** Patch the GPU methods of `backend`. Return a getter for their call count, or null if `backend` uses no GPU. */
export function installGpuCallCounter(backend) {
  if (!(backend in GPU_METHODS_BY_BACKEND)) return null;
  let callCount = 0;
  for (const [className, methodNames] of GPU_METHODS_BY_BACKEND[backend]) {
    const prototype = globalThis[className]?.prototype;
    if (!prototype) continue;
    for (const methodName of methodNames) {
      const originalMethod = prototype[methodName];
      prototype[methodName] = function (...args) {
        callCount += 1;
        return originalMethod.apply(this, args);
      };
    }
  }
  return () => callCount;
}
