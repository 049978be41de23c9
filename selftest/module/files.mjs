// Downloading and verifying files, so that a network or host fault is never attributed to the device.

/** An error that says nothing about the device. The caller may retry. */
export const createDownloadError = (message) => Object.assign(new Error(message), { name: "DownloadError" });

/** Returns the host's current bytes. `checksum` is optional, and `timeout` is in milliseconds. */
export async function fetchFile(url, checksum, timeout) {
  // The query may hold an access token, and messages are logged.
  const [name] = `${url}`.split("?");
  let bytes;
  try {
    const response = await fetch(url, { cache: "no-cache", signal: AbortSignal.timeout?.(timeout) });
    if (!response.ok) throw new Error(response.status);
    bytes = await response.arrayBuffer();
  } catch (error) {
    throw createDownloadError(`could not fetch ${name}: ${error.message}`);
  }
  // Adler-32, since a page on plain HTTP has no crypto.subtle.
  let [a, b] = [1, 0];
  for (const byte of new Uint8Array(bytes)) b = (b + (a = (a + byte) % 65521)) % 65521;
  if (checksum >= 0 && b * 65536 + a !== checksum) throw createDownloadError(`${name} is damaged or out of date`);
  return bytes;
}

/** Like `fetchFile`, but returns the parsed JSON. Some hosts answer any path with an HTML page. */
export async function fetchJson(url, checksum, timeout) {
  const bytes = await fetchFile(url, checksum, timeout);
  return new Response(bytes).json().catch(() => {
    throw createDownloadError(`${`${url}`.split("?")[0]} is damaged or out of date`);
  });
}

export const encodePath = (name) => name.replace(/[^/]+/g, encodeURIComponent);
