// The message format between processes; conformance/workers/wire.py describes it.

const ARRAY_TYPES = {
  bool: Uint8Array,
  complex64: Float32Array,
  float16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

/** A tensor in a request or a reply. `data` is a typed array, or an array of strings. */
export class WireTensor {
  constructor(dtype, shape, data) {
    Object.assign(this, { dtype, shape, data });
  }
}

export function getArrayType(dtype) {
  return ARRAY_TYPES[dtype];
}

/** Serialize `message` to a list of byte arrays: the header length, the JSON header and each blob. */
export function encodeMessage(message) {
  const blobs = [];
  const valueJson = JSON.stringify(message, (_, node) => {
    if (!(node instanceof WireTensor)) return node;
    if (node.dtype === "string") return { $texts: node.data, shape: node.shape };
    const bytes = new Uint8Array(node.data.buffer, node.data.byteOffset, node.data.byteLength);
    // A Blob rejects a view of a SharedArrayBuffer, which threaded WebAssembly uses.
    blobs.push(bytes.buffer instanceof ArrayBuffer ? bytes : bytes.slice());
    return { $blob: blobs.length - 1, dtype: node.dtype, shape: node.shape };
  });
  const blobSizesJson = JSON.stringify(blobs.map((blob) => blob.length));
  const header = new TextEncoder().encode(`{"blobs":${blobSizesJson},"value":${valueJson}}`);
  return [new Uint8Array(Uint32Array.of(header.length).buffer), header, ...blobs];
}

/** Read one message. `readBytes(size)` must return the next `size` bytes in a new ArrayBuffer. */
export function decodeMessage(readBytes) {
  const [headerLength] = new Uint32Array(readBytes(4));
  const header = JSON.parse(new TextDecoder().decode(readBytes(headerLength)));
  const blobs = header.blobs.map((size) => readBytes(size));
  const reviveTensors = (node) => {
    if (Array.isArray(node)) return node.map(reviveTensors);
    if (node === null || typeof node !== "object") return node;
    if (Array.isArray(node.$texts)) return new WireTensor("string", node.shape, node.$texts);
    if (typeof node.$blob === "number") {
      return new WireTensor(node.dtype, node.shape, new ARRAY_TYPES[node.dtype](blobs[node.$blob]));
    }
    return Object.fromEntries(Object.entries(node).map(([key, value]) => [key, reviveTensors(value)]));
  };
  return reviveTensors(header.value);
}
