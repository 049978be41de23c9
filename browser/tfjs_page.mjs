// Creates a tfjs session as a web page does: the library from script tags, and models over HTTP.

import { installGpuCallCounter } from "./gpu_calls.mjs";
import { createHostDevice } from "./tfjs_device_host.mjs";
import { createWebGlDevice } from "./tfjs_device_webgl.mjs";
import { createWebGpuDevice } from "./tfjs_device_webgpu.mjs";
import { TfjsSession } from "./tfjs_session.mjs";

const DEVICE_FACTORIES = {
  cpu: createHostDevice,
  wasm: createHostDevice,
  webgl: createWebGlDevice,
  webgpu: createWebGpuDevice,
};

function loadScript(src) {
  return new Promise((onload, reject) => {
    const onerror = () => reject(new Error(`could not load ${src}`));
    // With `async: false`, scripts download in parallel and execute in insertion order.
    const properties = { src, async: false, onload, onerror };
    document.head.append(Object.assign(document.createElement("script"), properties));
  });
}

export async function createSession({ scripts, libraryDirectory, backend }, reportStage) {
  const getGpuCallCount = installGpuCallCounter(backend);
  await Promise.all(scripts.map(loadScript));
  const { tf } = globalThis;
  // A release without setWasmPaths loads its only binary from its script's directory.
  tf.wasm?.setWasmPaths?.(new URL(`${libraryDirectory}/`, document.baseURI).href);
  const loadModel = ({ path, isLayers }) => {
    const url = new URL(`model/${encodeURIComponent(path)}`, document.baseURI).href;
    return isLayers ? tf.loadLayersModel(url) : tf.loadGraphModel(url);
  };
  return new TfjsSession({ tf, loadModel, reportStage, getGpuCallCount, createDevice: DEVICE_FACTORIES[backend] });
}
