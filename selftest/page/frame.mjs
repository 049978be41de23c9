// One backend's frame. It loads the library, and calls the module just as an app does.

import { chooseBackend } from "../selftest.mjs";
import { checkBlobUrlsAllowed, downloadAsBlobUrl } from "./download.mjs";
import { createDownloadError } from "./files.mjs";

/** Returns the renderer name of a WebGL context or a WebGPU device. */
function getRendererName({ gl, device }) {
  if (gl) return gl.getParameter(gl.getExtension("WEBGL_debug_renderer_info")?.UNMASKED_RENDERER_WEBGL ?? gl.RENDERER);
  const { vendor, architecture, description } = device?.adapterInfo ?? {};
  return [vendor, architecture, description].filter(Boolean).join(" ") || null;
}

/** Tests one backend, and returns its result. */
async function testBackend(library, backend, manifestChecksum) {
  try {
    return (await chooseBackend(library, { backends: [backend], manifestChecksum })).results[0];
  } catch (error) {
    if (!error.results) throw error;
    // The library's files are verified and in memory, so its failure to start is the device's.
    return { ...error.results[0], status: "error" };
  }
}

globalThis.check = async (column, checksums) => {
  await checkBlobUrlsAllowed();
  const { loadLibrary } = await import(`./${column.library}.mjs`).catch((error) => {
    throw createDownloadError(`could not load page/${column.library}.mjs: ${error.message}`);
  });
  if (!loadLibrary) throw createDownloadError(`page/${column.library}.mjs is damaged or out of date`);
  const names = column.files.map((path) => path.replace("library/", ""));
  const download = (name) => downloadAsBlobUrl(`library/${name}`, checksums[`library/${name}`]);
  const { library, versions, getGpu, caveats = [] } = await loadLibrary(names, download, column);
  const result = await testBackend(library, column.backend, checksums["selftest.json"]);
  if (result.status === "pass") result.caveats.push(...caveats);
  return { ...result, versions, renderer: result.status === "unavailable" ? null : getRendererName(await getGpu()) };
};
