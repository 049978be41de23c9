// Turns WebGPU errors into exceptions. WebGPU itself does not throw on an invalid dispatch or a lost device.

import { ClassifiedError, DeviceReportedError } from "./calls.mjs";

const ERROR_SCOPES = ["validation", "out-of-memory", "internal"];

/**
 * Return a function that runs a task, and throws if `device` reports an error or is lost during it.
 * `flushCommands` submits any commands that the library has batched.
 */
export function createWebGpuGuard(device, flushCommands = () => {}) {
  const deviceLost = device.lost.then(({ message }) => {
    throw new ClassifiedError("crashed", `the WebGPU device was lost: ${message}`);
  });
  deviceLost.catch(() => {});

  async function runInErrorScopes(task) {
    ERROR_SCOPES.forEach((scope) => device.pushErrorScope(scope));
    const result = await task();
    flushCommands();
    const errors = await Promise.all(ERROR_SCOPES.map(() => device.popErrorScope()));
    const error = errors.find(Boolean);
    if (error) throw new DeviceReportedError(`WebGPU reported: ${error.message}`, result);
    return result;
  }

  return (task) => Promise.race([deviceLost, runInErrorScopes(task)]);
}

/** Return the renderer, limits and features that a GPUDevice reports. */
export function getDeviceInfo({ adapterInfo, limits, features }) {
  const details = { limits: {}, features: [...features].sort() };
  // The limits are getters on the prototype, which Object.entries would skip.
  for (const name in limits) {
    if (typeof limits[name] === "number") details.limits[name] = limits[name];
  }
  return { renderer: describeAdapter(adapterInfo), details };
}

function describeAdapter(adapterInfo) {
  const parts = [adapterInfo?.vendor, adapterInfo?.architecture, adapterInfo?.description].filter(Boolean);
  if (adapterInfo?.isFallbackAdapter) parts.push("(software)");
  return parts.join(" ") || "unnamed adapter";
}
