// An app that configures onnxruntime-web, and calls a self-test's module. It runs in library/.
async ({ options, usesProxy, usesCustomDevice }) => {
  const { chooseBackend } = await import("../selftest.mjs");
  const ort = await import("./ort.webgpu.min.mjs");
  ort.env.wasm.proxy = usesProxy;
  let submitCount = 0;
  if (usesCustomDevice) {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    device.queue.submit = (commands) => {
      submitCount += 1;
      GPUQueue.prototype.submit.call(device.queue, commands);
    };
    options.sessionOptions = { executionProviders: [{ name: "webgpu", device }] };
  }
  const [result] = (await chooseBackend(ort, options)).results;
  return { ...result, submitCount };
};
