// Loads LiteRT.js. This module has no imports, because it is copied into reproducers and self-tests.

/** Import the LiteRT.js module. `getFileUrl` maps the name of a library file to its URL. */
export async function importLiteRt(getFileUrl) {
  const source = await (await fetch(getFileUrl("litert-core.js"))).text();
  // Rewrite the bare specifier, because Firefox accepts an import map only before a page's first module.
  const linkedSource = source.replace('"@litertjs/wasm-utils"', JSON.stringify(getFileUrl("litert-wasm-utils.js")));
  return import(URL.createObjectURL(new Blob([linkedSource], { type: "text/javascript" })));
}

/** Return the build that `loadLiteRt` selects from a directory, with `jspi` set for WebGPU as its README advises. */
export async function selectBuild(litert, backend) {
  if (!(await litert.supportsFeature("relaxedSimd"))) return "litert_wasm_compat_internal";
  const useJspi = backend === "webgpu" && (await litert.supportsFeature("jspi"));
  return useJspi ? "litert_wasm_jspi_internal" : "litert_wasm_internal";
}

// The first message only reports a graph split between GPU and CPU. The second is logged at every start.
const IGNORED_LOG_PATTERN = /Following operations are not supported by GPU|NPU accelerator could not/;
const FATAL_LOG_PATTERN = /^ERROR: (\[|.*failed to)/i;
// Captures the specific cause of the generic "Failed to initialize kernel".
const KERNEL_ERROR_CAUSE_PATTERN = /^E\d+ .* Failed to create \S+: (.*)/;

/**
 * Load the build at `scriptUrl`. Return a function that runs a task and throws if LiteRT.js logged
 * a fatal error during it: LiteRT.js itself does not throw then, and returns uninitialized memory.
 */
export async function startLiteRt(litert, scriptUrl, emscriptenSettings) {
  let errorLines = [];
  const printErr = (line) => {
    if (!line.startsWith("INFO")) console.error(line);
    if (/^(ERROR|WARNING)/.test(line) && !IGNORED_LOG_PATTERN.test(line)) errorLines.push(line);
    const causeMatch = KERNEL_ERROR_CAUSE_PATTERN.exec(line);
    if (causeMatch) errorLines.push(causeMatch[1]);
  };
  globalThis.Module = { ...emscriptenSettings, printErr };
  await litert.loadLiteRt(scriptUrl);
  return async (task) => {
    errorLines = [];
    const result = await task().catch((error) => {
      // An exception from LiteRT.js gives only a source location, so prepend the logged lines.
      throw errorLines.length > 0 ? new Error([...errorLines, error?.message ?? error].join("\n")) : error;
    });
    if (errorLines.some((line) => FATAL_LOG_PATTERN.test(line))) throw new Error(errorLines.join("\n"));
    return result;
  };
}
