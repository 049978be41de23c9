// The session that replaces this frame's document with a reproducer page, and waits for its verdict.

const POLL_INTERVAL_MILLISECONDS = 50;

async function runReproducer() {
  const html = await (await fetch("model/reproducer")).text();
  // Users open a reproducer from a file: URL, where WebAssembly threads are unavailable.
  delete globalThis.SharedArrayBuffer;
  // document.open keeps the realm, so this function continues to run.
  document.open();
  document.write(html);
  document.close();
  while (!document.body?.dataset.verdict) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MILLISECONDS));
  }
  return document.body.dataset.verdict;
}

export const createSession = () => ({ start: () => ({}), run: runReproducer });
