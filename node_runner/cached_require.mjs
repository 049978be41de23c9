// Loads tfjs through V8's code cache, because every model runs in a new process.

import { createHash } from "node:crypto";
import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import Module, { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { Script } from "node:vm";

const modulesByFilename = new Map();

/** Return a `require` for `filename` that loads @tensorflow packages through the code cache, and others as usual. */
export function createCachedRequire(filename) {
  const require = createRequire(filename);
  return (name) => (name.startsWith("@tensorflow/") ? loadCachedModule(require.resolve(name)) : require(name));
}

function loadCachedModule(filename) {
  if (modulesByFilename.has(filename)) return modulesByFilename.get(filename).exports;
  const module = { exports: {} };
  modulesByFilename.set(filename, module);
  // The supervisor gives its workers a private temporary directory, and removes it.
  const cachePath = join(tmpdir(), `${createHash("sha256").update(filename).digest("hex")}.v8`);
  const cachedData = existsSync(cachePath) ? readFileSync(cachePath) : undefined;
  const script = new Script(Module.wrap(readFileSync(filename, "utf8")), { filename, cachedData });
  const wrapperArgs = [module.exports, createCachedRequire(filename), module, filename, dirname(filename)];
  script.runInThisContext().apply(module.exports, wrapperArgs);
  if (!cachedData) {
    // Create the cache after the run, so that it includes lazily compiled functions.
    // Write it atomically, because another process may be reading it.
    const temporaryPath = `${cachePath}.${process.pid}`;
    writeFileSync(temporaryPath, script.createCachedData());
    renameSync(temporaryPath, cachePath);
  }
  return module.exports;
}
