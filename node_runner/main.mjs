// The Node worker, which runs one model. Its last argument is the file descriptor of a socket to the supervisor.

import { webcrypto } from "node:crypto";
import { existsSync, readFileSync, readSync, writeSync } from "node:fs";
import { join } from "node:path";

import { serveCalls } from "../browser/calls.mjs";
import { createHostDevice } from "../browser/tfjs_device_host.mjs";
import { TfjsSession } from "../browser/tfjs_session.mjs";
import { decodeMessage, encodeMessage } from "../browser/wire.mjs";
import { createCachedRequire } from "./cached_require.mjs";
import { executeWithRoundingErrors } from "./rounding_errors.mjs";

const socketDescriptor = Number(process.argv.at(-1));
globalThis.crypto ??= webcrypto;

/** Read exactly `size` bytes from the socket, or exit if the supervisor has closed it. */
function readBytes(size) {
  const bytes = new Uint8Array(size);
  let offset = 0;
  while (offset < size) {
    const byteCount = readSync(socketDescriptor, bytes, offset, size - offset);
    if (byteCount === 0) process.exit(0);
    offset += byteCount;
  }
  return bytes.buffer;
}

function sendReply(reply) {
  for (const chunk of encodeMessage(reply)) {
    let offset = 0;
    while (offset < chunk.length) offset += writeSync(socketDescriptor, chunk, offset);
  }
}

/** Load a model through an in-memory IOHandler, because only tfjs-node has one for files. */
function loadModelFromDisk(tf, { path, files, isLayers }) {
  const modelJson = JSON.parse(new TextDecoder().decode(readFileSync(files[path])));
  modelJson.weightsManifest ??= [];
  const shardNames = modelJson.weightsManifest.flatMap((group) => group.paths);
  const weightData = new Uint8Array(Buffer.concat(shardNames.map((name) => readFileSync(files[name])))).buffer;
  const weightSpecs = modelJson.weightsManifest.flatMap((group) => group.weights);
  // Omit trainingConfig, which may name a loss that tfjs does not implement.
  const ioHandler = { load: async () => ({ ...modelJson, trainingConfig: undefined, weightSpecs, weightData }) };
  return isLayers ? tf.loadLayersModel(ioHandler) : tf.loadGraphModel(ioHandler);
}

function createSession({ nodeModules, scripts }, reportStage) {
  const require = createCachedRequire(join(nodeModules, "index.js"));
  const isBackendRequested = (backend) => scripts.some((name) => name.includes(`backend-${backend}`));
  const tf = require("@tensorflow/tfjs");
  // Releases before 4 predate Node's fetch, and would try to stream their WebAssembly from a file path.
  if (parseInt(tf.version_core) < 4) delete WebAssembly.instantiateStreaming;
  if (isBackendRequested("wasm")) {
    // Require the bundle by path, because the main entry point of some old releases fails to load.
    const bundles = [".node.js", ".js"].map((suffix) => `@tensorflow/tfjs-backend-wasm/dist/tf-backend-wasm${suffix}`);
    tf.wasm = require(bundles.find((path) => existsSync(join(nodeModules, path))));
  }
  try {
    // Loaded only to register its flags: --flag applies to every tfjs runtime, and an unknown flag is an error.
    if (isBackendRequested("webgpu")) require("@tensorflow/tfjs-backend-webgpu");
  } catch (error) {
    console.warn(`no WebGPU flags in this tfjs: ${error.message}`);
  }
  globalThis.tf = tf;
  const loadModel = (description) => loadModelFromDisk(tf, description);
  const versions = { node: process.versions.node };
  const executeModel = (...parameters) => executeWithRoundingErrors(tf, ...parameters);
  return new TfjsSession({ tf, loadModel, reportStage, versions, executeModel, createDevice: createHostDevice });
}

await serveCalls({ receiveRequest: () => decodeMessage(readBytes), sendReply, createSession });
