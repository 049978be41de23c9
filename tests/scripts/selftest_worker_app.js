// An app that calls an ONNX self-test's module in a blob: worker. It runs in the bundle's library/.
async (options) => {
  async function runInWorker({ data: { options, libraryUrl } }) {
    try {
      const { chooseBackend } = await import(new URL("../selftest.mjs", libraryUrl));
      postMessage(await chooseBackend(await import(`${libraryUrl}ort.wasm.min.mjs`), options));
    } catch (error) {
      postMessage({ backend: `${error}` });
    }
  }
  const worker = new Worker(URL.createObjectURL(new Blob([`onmessage = ${runInWorker}`])));
  worker.postMessage({ options, libraryUrl: location.href });
  return new Promise((resolve) => (worker.onmessage = ({ data }) => resolve(data)));
};
