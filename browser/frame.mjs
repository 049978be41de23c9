// The iframe that runs one model in device.html. It notifies that page through events on its own element.

import { getErrorMessage } from "./calls.mjs";
import { serveMailbox } from "./mailbox.mjs";

const iframeElement = frameElement;
const notifyParent = (eventType, detail) => iframeElement.dispatchEvent(new CustomEvent(eventType, { detail }));

for (const level of ["log", "info", "warn", "error"]) {
  const originalMethod = console[level];
  console[level] = (...values) => {
    notifyParent("console", values.map(formatLogValue).join(" "));
    originalMethod(...values);
  };
}
addEventListener("error", ({ message }) => notifyParent("console", message));
addEventListener("unhandledrejection", ({ reason }) => notifyParent("console", formatLogValue(reason)));

function formatLogValue(value) {
  try {
    return getErrorMessage(value);
  } catch {
    return typeof value;
  }
}

/** Notify the parent and never settle: a network error is not a failure of the model, so the library must not see it. */
function handleNetworkError(error) {
  if (error?.name === "AbortError") throw error;
  notifyParent("connection-lost");
  return new Promise(() => {});
}

const nativeFetch = fetch.bind(globalThis);
const serverBaseUrl = new URL(".", location.href).href;

/** A `fetch` that passes the network errors of requests under `serverBaseUrl` to `handleNetworkError`. */
async function fetchWithErrorHandling(resource, options) {
  const url = new URL(resource?.url ?? resource, serverBaseUrl);
  if (!url.href.startsWith(serverBaseUrl)) return nativeFetch(resource, options);
  const response = await nativeFetch(resource, options).catch(handleNetworkError);
  // Buffer the body here, because the connection can also break while it is being read.
  return new Response(await response.arrayBuffer().catch(handleNetworkError), response);
}

globalThis.fetch = fetchWithErrorHandling;
// No top-level await: WebKit loops forever on one that settles after its frame has been removed.
serveMailbox(location.search.slice(1), fetchWithErrorHandling, ({ error }) => {
  if (error?.kind === "crashed") notifyParent("context-lost");
}).catch(() => {
  // The server has closed the mailbox, and the parent page is about to remove this frame.
});
