// Loading LiteRT.js for the self-test's page.

import { selectBuild, importLiteRt } from "./litert_library.mjs";

export async function loadLibrary(names, download, { backend, version }) {
  const urls = {};
  for (const name of names.filter((name) => name.startsWith("litert-"))) urls[name] = await download(name);
  const litert = await importLiteRt((name) => urls[name]);
  const build = await selectBuild(litert, backend);
  const [script, binary] = await Promise.all([download(`${build}.js`), download(`${build}.wasm`)]);
  // Emscripten's settings. loadLiteRt treats a URL as a directory unless it ends in ".js".
  globalThis.Module = { locateFile: () => binary };
  await litert.loadLiteRt(`${script}#.js`);
  const getGpu = () => ({ device: backend === "webgpu" ? litert.getWebGpuDevice() : null });
  return { library: litert, versions: { "@litertjs/core": version }, getGpu };
}
