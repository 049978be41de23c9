// An app that compiles its LiteRT model in an environment without a GPU. It runs in library/.
async () => {
  const { chooseBackend } = await import("../selftest.mjs");
  const { importLiteRt } = await import("../page/litert_library.mjs");
  const litert = await importLiteRt((name) => new URL(name, location.href).href);
  await litert.loadLiteRt("./");
  const environment = await litert.Environment.create({ webGpuDevice: null });
  return chooseBackend(litert, { compileOptions: { environment } });
};
