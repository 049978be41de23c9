// An app that uses the module of a LiteRT self-test twice. It runs in the directory's library/.
async (options) => {
  const { chooseBackend } = await import("../selftest.mjs");
  const { importLiteRt } = await import("../page/litert_library.mjs");
  const litert = await importLiteRt((name) => new URL(name, location.href).href);
  await litert.loadLiteRt("./", { jspi: options.backends.includes("webgpu") });
  return Promise.all([chooseBackend(litert, options), chooseBackend(litert, options)]);
};
