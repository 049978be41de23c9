// The HTTP transport for RPC: a frame gets each request from a mailbox URL, and posts its replies to that URL.

import { serveCalls } from "./calls.mjs";
import { decodeMessage, encodeMessage } from "./wire.mjs";

/** Serve the calls for one model. `originalFetch` is captured before the init script, which may wrap `fetch`. */
export function serveMailbox(mailboxUrl, originalFetch, onReply = () => {}) {
  async function receiveRequest() {
    const message = await (await originalFetch(mailboxUrl)).arrayBuffer();
    let offset = 0;
    return decodeMessage((byteCount) => {
      const start = offset;
      offset += byteCount;
      return message.slice(start, offset);
    });
  }

  async function sendReply(reply) {
    onReply(reply);
    // Chromium posts a Blob about 30 times faster than a typed array.
    await originalFetch(mailboxUrl, { method: "POST", body: new Blob(encodeMessage(reply)) });
  }

  async function createSession(options, reportStage) {
    const sessionModule = await import(`./${options.library}_page.mjs`);
    return sessionModule.createSession(options, reportStage);
  }

  return serveCalls({ receiveRequest, sendReply, createSession });
}
