// A cache of compiled WebAssembly modules. They are immutable, and are the only state that a page's frames share.

const modulePromisesByUrl = new Map();

export function compileWasmCached(url) {
  if (!modulePromisesByUrl.has(url)) {
    const modulePromise = WebAssembly.compileStreaming(fetch(url));
    modulePromisesByUrl.set(url, modulePromise);
    // Evict a failure, so that an interrupted download does not fail the next frame too.
    modulePromise.catch(() => modulePromisesByUrl.delete(url));
  }
  return modulePromisesByUrl.get(url);
}
