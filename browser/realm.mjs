// The entry point of the iframe that runs one model in a Chromium page.

import { serveMailbox } from "./mailbox.mjs";

await serveMailbox(parent.location.search.slice(1), fetch.bind(globalThis));
parent.replaceFrame();
