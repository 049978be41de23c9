// Verified files as blob: URLs, so that a library runs the bytes that were hashed and fetches nothing.

import { createDownloadError, fetchFile, encodePath } from "./files.mjs";

export const DOWNLOAD_TIMEOUT_MILLISECONDS = 600_000;

const createBlobUrl = (content, type) => URL.createObjectURL(new Blob([content], { type }));

/** Downloads and verifies the file at `path`, and returns a blob: URL of its bytes. */
export async function downloadAsBlobUrl(path, checksum) {
  const bytes = await fetchFile(encodePath(path), checksum, DOWNLOAD_TIMEOUT_MILLISECONDS);
  return createBlobUrl(bytes, path.endsWith(".wasm") ? "application/wasm" : "text/javascript");
}

/** Throws if the host's policy blocks blob: URLs, which a library would report as a backend's failure. */
export async function checkBlobUrlsAllowed() {
  const url = createBlobUrl("", "text/javascript");
  await Promise.all([import(url), fetch(url)]).catch(() => {
    throw createDownloadError("the host's Content-Security-Policy must allow blob: in script-src and connect-src");
  });
}
