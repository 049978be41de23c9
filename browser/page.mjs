// The entry point of a Chromium page. Each model runs in a new iframe, which is cheaper than a reload.

import { compileWasmCached } from "./device_compiler.mjs";

globalThis.compileWasmCached = compileWasmCached;

/** Replace the iframe. Removing the old one terminates its workers, timers and GPU device. */
globalThis.replaceFrame = () => {
  // A blank iframe inherits the page's origin and base URL, and needs no navigation.
  const frame = document.createElement("iframe");
  frame.hidden = true;
  document.body.replaceChildren(frame);
  const script = frame.contentDocument.createElement("script");
  frame.contentDocument.head.append(Object.assign(script, { type: "module", src: "realm.mjs" }));
};

replaceFrame();
