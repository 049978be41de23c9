import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: [".venv/", "conformance-report/", "dist/"] },
  js.configs.recommended,
  { languageOptions: { globals: globals.browser } },
  { files: ["browser/page.mjs"], languageOptions: { globals: { replaceFrame: "readonly" } } },
  { files: ["node_runner/**", "tests/scripts/**"], languageOptions: { globals: globals.node } },
  // These run after tfjs has been loaded by a script tag.
  {
    files: ["browser/reproducer_tfjs.mjs", "tests/scripts/**", "benchmarks/**"],
    languageOptions: { globals: { tf: "readonly" } },
  },
];
