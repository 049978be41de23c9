// Detects the dispatches with which LiteRT.js only copies tensors to and from its internal layout.

// The shader modules, pipelines and passes of such copies. LiteRT.js reuses pipelines across models.
const layoutCopyObjects = new WeakSet();

/** Call `onCopy` for each dispatch that only copies. Return a function that removes the hooks. */
export function watchCopies(onCopy) {
  // `listener` receives the first argument, and the return value or else the receiver.
  const hookMethod = ({ prototype }, methodName, listener) => {
    const originalMethod = prototype[methodName];
    prototype[methodName] = function (...args) {
      const result = originalMethod.apply(this, args);
      listener(args[0], result ?? this);
      return result;
    };
    return () => (prototype[methodName] = originalMethod);
  };
  const isCopy = (gpuObject) => layoutCopyObjects.has(gpuObject);
  const setIsCopy = (gpuObject, value) => layoutCopyObjects[value ? "add" : "delete"](gpuObject);
  const hookRemovers = [
    // Only the copy shaders have a binding named buffer_buffer.
    hookMethod(GPUDevice, "createShaderModule", ({ code }, shader) => setIsCopy(shader, /> buffer_buffer /.test(code))),
    hookMethod(GPUDevice, "createComputePipeline", ({ compute }, pipeline) => setIsCopy(pipeline, isCopy(compute.module))),
    hookMethod(GPUComputePassEncoder, "setPipeline", (pipeline, pass) => setIsCopy(pass, isCopy(pipeline))),
    hookMethod(GPUComputePassEncoder, "dispatchWorkgroups", (_, pass) => isCopy(pass) && onCopy()),
  ];
  return () => hookRemovers.forEach((removeHook) => removeHook());
}
