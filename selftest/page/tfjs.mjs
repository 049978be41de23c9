// Loading tfjs for the self-test's page.

import { createElement } from "./dom.mjs";
import { createDownloadError } from "./files.mjs";

const AsyncFunction = (async () => {}).constructor;
const BINARY_NAMES = ["", "-simd", "-threaded-simd"].map((variant) => `tfjs-backend-wasm${variant}.wasm`);
const NO_THREADS = "the page ran WebAssembly without threads, which a cross-origin isolated app would use";

export async function loadLibrary(names, download, { backend, flags, initScript }) {
  const urls = Object.fromEntries(await Promise.all(names.map(async (name) => [name, await download(name)])));
  for (const name of names.filter((name) => name.endsWith(".js"))) {
    await new Promise((load, reject) => {
      const error = () => reject(createDownloadError(`could not load library/${name}`));
      document.head.append(createElement("script", { src: urls[name], load, error }));
    });
  }
  const { tf } = globalThis;
  if (tf.wasm) {
    const [basicBinary, simdBinary] = BINARY_NAMES.map((name) => urls[name]);
    if (tf.wasm.setWasmPaths) {
      // It requires an entry for every variant.
      tf.wasm.setWasmPaths(Object.fromEntries(BINARY_NAMES.map((name) => [name, urls[name] ?? basicBinary])));
    } else {
      // An old release takes one path, whose variant must be the one that its loader selects.
      const usesSimd = simdBinary && (await tf.env().getAsync("WASM_HAS_SIMD_SUPPORT"));
      tf.wasm.setWasmPath(usesSimd ? simdBinary : basicBinary);
    }
    // The directory has no threaded build, which only a cross-origin isolated page could use.
    // An old release lacks the flag, and throws if it is set.
    if (tf.env().flagRegistry.WASM_HAS_MULTITHREAD_SUPPORT) tf.env().set("WASM_HAS_MULTITHREAD_SUPPORT", false);
  }
  if (initScript !== null) await new AsyncFunction(initScript)();
  for (const [name, value] of Object.entries(flags)) tf.env().set(name, value);
  const getGpu = () => ({ gl: tf.findBackend(backend)?.gpgpu?.gl, device: tf.findBackend(backend)?.device });
  const caveats = backend === "wasm" && globalThis.crossOriginIsolated ? [NO_THREADS] : [];
  return { library: tf, versions: { tfjs: tf.version_core }, getGpu, caveats };
}
