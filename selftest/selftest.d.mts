/** The result of running the samples on one backend. */
export interface BackendResult<Backend extends string = string> {
  backend: Backend;
  /**
   * - `mismatch`: an output is outside its tolerance.
   * - `error`: it threw, hung, lost its device, or its GPU refused some of the work.
   * - `unavailable`: the device, or the app's build of the library, lacks it.
   * - `unjudged`: it ran, but the sample is too noisy on this device for a match to mean anything.
   * - `download-failed`: the library could not load its own WebAssembly, so the backend is untested.
   */
  status: "pass" | "mismatch" | "error" | "unavailable" | "unjudged" | "download-failed";
  /** Why it did not pass. */
  message: string;
  /** The last stage that started, and the index of its sample. */
  stage: "start" | "load" | "run" | "decoy" | "rerun" | "check";
  sample: number;
  /** Its draws or dispatches. With 0, a pass says nothing of the GPU. null if none were observable. */
  gpuCalls: number | null;
  /** For a pass: what could not be checked. Empty for any other status. */
  caveats: string[];
}

export interface Options<Backend extends string = string> {
  /** The backends to try, in order. Default: webgpu, webgl, wasm and cpu; for ONNX and LiteRT, webgpu and wasm. */
  backends?: readonly Backend[];
  /** Where selftest.json and selftest.bin are served. A query is sent with each file. Default: beside this module. */
  folder?: string | URL;
  /** The URL of the model's .json, .onnx or .tflite file. A query is sent with each file. Default: the copy in the folder. */
  model?: string | URL;
  /** The timeout in seconds for each fetch, start, load and run. Default: 60. */
  timeout?: number;
  /**
   * For onnxruntime-web: the app's session options. Each backend gets only its own entry of
   * `executionProviders`, and `externalData` is replaced by the verified files. wasm is tested
   * without `enableGraphCapture` and `preferredOutputLocation`.
   */
  sessionOptions?: object;
  /** For LiteRT.js: the app's compile options. `accelerator` is replaced. */
  compileOptions?: object;
}

export interface Choice<Backend extends string = string> {
  /** The first backend that passes on this device, or null if none does. A failed download never gives null. */
  backend: Backend | null;
  /** One for each backend that was tried. */
  results: BackendResult<Backend>[];
}

/** A file could not be fetched, or is not the one that `conformance selftest` wrote. It is no verdict. */
export interface DownloadError extends Error {
  name: "DownloadError";
  /** Present if the file was the library's own, and no other backend passed. */
  results?: BackendResult[];
}

/** The app's own `tf`, `ort` or loaded `@litertjs/core`, whichever runs this model. */
export type Library =
  | { setBackend(name: string): Promise<boolean> }
  | { InferenceSession: unknown }
  | { loadAndCompile: unknown };

/**
 * Tries backends in order, each twice with perturbed inputs in between, until one passes.
 *
 * tfjs is left on that backend. Concurrent calls are serialized. The promise is rejected with a `DownloadError` if
 * a download fails, and with LiteRT.js's own error if that library has not been loaded.
 */
export function chooseBackend<Backend extends string = string>(
  library: Library,
  options?: Options<Backend>,
): Promise<Choice<Backend>>;
