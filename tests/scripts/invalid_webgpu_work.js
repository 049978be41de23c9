// Adds an invalid createBuffer call to each submission. It fails validation, and does not affect the outputs.
const { createCommandEncoder } = GPUDevice.prototype;
GPUDevice.prototype.createCommandEncoder = function (...args) {
  this.createBuffer({ size: 4, usage: 0 });
  return createCommandEncoder.apply(this, args);
};
