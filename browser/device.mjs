// The page for a browser without an automation driver. It applies each state that the server sends.

import { compileWasmCached } from "./device_compiler.mjs";
import { renderState, setWakeLockEnabled, showStatus } from "./device_view.mjs";

const HEARTBEAT_INTERVAL_MILLISECONDS = 1000;
const RECONNECT_DELAY_MILLISECONDS = 1000;
// These limits keep a heartbeat within the server's maximum request size.
const MAX_LINES_PER_HEARTBEAT = 10;
const MAX_LINE_LENGTH = 1000;
const MAX_PENDING_LINES = 200;

const pendingConsoleLines = [];
// The current connection, and the iframe that it requested. No frame outlives its connection.
let connection = null;
let frame = null;
let reconnectTimer;

function generateRandomId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/**
 * Replace the frame with one that serves `mailbox`, or only remove it if `mailbox` is null.
 * Removing a frame terminates its workers, timers and GPU device.
 */
function setFrame(mailbox) {
  if (mailbox === (frame?.name ?? null)) return;
  // The page can reload before the "context-lost" event is dispatched.
  if (frame?.contentWindow?.isContextLost?.()) sessionStorage.lastFrame = "context-lost";
  frame?.remove();
  frame = null;
  // sessionStorage survives a reload, so after a crash lastFrame is still "running".
  if (mailbox) sessionStorage.lastFrame = "running";
  else if (sessionStorage.lastFrame === "running") sessionStorage.lastFrame = "orderly";
  if (!mailbox) return;
  frame = Object.assign(document.createElement("iframe"), { name: mailbox, hidden: true });
  frame.src = `frame.html?${mailbox}`;
  frame.addEventListener("connection-lost", ({ target }) => {
    if (target === frame) reconnect();
  });
  frame.addEventListener("context-lost", () => {
    sessionStorage.lastFrame = "context-lost";
  });
  frame.addEventListener("console", ({ detail: line }) => {
    if (pendingConsoleLines.length < MAX_PENDING_LINES) pendingConsoleLines.push(line.slice(0, MAX_LINE_LENGTH));
  });
  document.body.append(frame);
}

function connect() {
  const id = generateRandomId();
  const query = new URLSearchParams({ visit: id, tab: sessionStorage.tab, last: sessionStorage.lastFrame ?? "" });
  connection = { id, eventSource: new EventSource(`events?${query}`) };
  connection.eventSource.onmessage = ({ data }) => applyState(JSON.parse(data));
  connection.eventSource.onerror = reconnect;
}

function applyState(state) {
  if (state.refusal) {
    reconnect();
    showStatus("Not this page", state.refusal);
    return;
  }
  renderState(state);
  setWakeLockEnabled(!state.ending);
  if (state.ending) disconnect();
  else setFrame(state.frame);
}

function disconnect() {
  clearTimeout(reconnectTimer);
  setFrame(null);
  connection?.eventSource.close();
  connection = null;
}

function reconnect(event) {
  disconnect();
  if (event?.type === "error") {
    showStatus("No connection", "The command has ended, or cannot be reached. Trying again.");
  }
  reconnectTimer = setTimeout(connect, RECONNECT_DELAY_MILLISECONDS);
}

/** Post the page's visibility and pending console lines. `userLeft` means that the user is navigating away. */
function sendHeartbeat({ userLeft = false } = {}) {
  if (!connection) return;
  const heartbeat = {
    visit: connection.id,
    hidden: document.hidden,
    left: userLeft,
    console: pendingConsoleLines.splice(0, MAX_LINES_PER_HEARTBEAT),
  };
  const body = JSON.stringify(heartbeat, (_, value) => value.toWellFormed?.() ?? value);
  fetch("news", { method: "POST", body, keepalive: userLeft || document.hidden }).catch(() => {});
}

function handleUnload() {
  sendHeartbeat({ userLeft: sessionStorage.lastFrame !== "context-lost" });
  // The reconnect timer fires only if the user cancels the navigation or returns to the page.
  if (connection) reconnect();
}

if (navigator.cookieEnabled) {
  globalThis.compileWasmCached = compileWasmCached;
  // The cookie identifies this device in every request.
  if (!document.cookie.includes("conformance-device=")) {
    document.cookie = `conformance-device=${generateRandomId()}; SameSite=Strict`;
  }
  sessionStorage.tab ??= generateRandomId();
  // Firefox fails the frame's requests as soon as a reload begins, which is before "pagehide".
  for (const eventType of ["beforeunload", "pagehide"]) addEventListener(eventType, handleUnload);
  document.addEventListener("visibilitychange", () => sendHeartbeat());
  setInterval(sendHeartbeat, HEARTBEAT_INTERVAL_MILLISECONDS);
  connect();
} else {
  showStatus("Cookies are off", "This page needs one, so that only this device gets the model.");
}
