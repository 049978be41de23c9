// Loading onnxruntime-web for the self-test's page.

export async function loadLibrary([mainName, ...runtimeNames], download, { backend }) {
  const downloadByExtension = (extension) => download(runtimeNames.find((name) => name.endsWith(extension)));
  const [main, mjs, wasm] = await Promise.all([download(mainName), ...[".mjs", ".wasm"].map(downloadByExtension)]);
  const ort = await import(main);
  ort.env.wasm.wasmPaths = { mjs, wasm };
  const getGpu = async () => ({ device: backend === "webgpu" ? await ort.env.webgpu.device : null });
  return { library: ort, versions: { "onnxruntime-web": ort.env.versions.web }, getGpu };
}
