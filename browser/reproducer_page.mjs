// Code shared by all reproducer pages. It is inlined into the page, before the library-specific code.

const MAX_REPORTED_MISMATCHES = 8;

export const problem = JSON.parse(document.getElementById("problem").textContent);

/** Return the contents of the files embedded at the end of this page, by name. */
export async function unpackFiles() {
  const files = new Map();
  for (const { dataset, textContent } of document.querySelectorAll("script[data-file]")) {
    const compressed = await fetch(`data:application/gzip;base64,${textContent}`);
    const stream = compressed.body.pipeThrough(new DecompressionStream("gzip"));
    files.set(dataset.file, await new Response(stream).arrayBuffer());
  }
  return files;
}

export function createBlobUrl(bytes, type = "text/javascript") {
  return URL.createObjectURL(new Blob([bytes], { type }));
}

/** Compare the outputs of `computeOutputs`, each a `{ shape, values }` by name, with `problem.expected`. */
export async function compareAndShowVerdict(computeOutputs) {
  let outputs;
  try {
    outputs = await computeOutputs();
  } catch (error) {
    return showVerdict("raised", `REPRODUCED: it throws\n${error.stack ?? error}`);
  }
  const mismatchLines = Object.entries(problem.expected).flatMap(([name, expected]) =>
    describeMismatches(name, outputs[name], expected),
  );
  if (mismatchLines.length === 0) return showVerdict("right", "Not reproduced: every output is right.");
  return showVerdict("wrong", ["REPRODUCED: the result is wrong", ...mismatchLines].join("\n"));
}

export function showUnavailable(error) {
  showVerdict("unavailable", `This browser cannot try it: ${error.message}`);
}

function showVerdict(verdict, text) {
  document.getElementById("result").textContent = text;
  document.body.dataset.verdict = verdict;
}

/** Return lines that describe how the output `name` differs from its expected values; none if it matches. */
function describeMismatches(name, actual, { shape, values, atol, rtol }) {
  if (!actual) return [`${name}: the output is missing`];
  if (`${actual.shape}` !== `${shape}`) return [`${name}: got the shape [${actual.shape}], expected [${shape}]`];
  // Adding 0 turns -0 into 0, and Object.is matches NaN with NaN.
  const isClose = (actualValue, expectedValue) =>
    Object.is(actualValue + 0, expectedValue + 0) ||
    (Number.isFinite(expectedValue) &&
      Math.abs(actualValue - expectedValue) <= Math.max(atol, rtol * Math.abs(expectedValue)));
  const mismatchIndices = [...values.keys()].filter((index) =>
    typeof actual.values[index] === "bigint"
      ? actual.values[index] !== BigInt(values[index])
      : !isClose(actual.values[index], Number(values[index])),
  );
  if (mismatchIndices.length === 0) return [];
  const examples = mismatchIndices
    .slice(0, MAX_REPORTED_MISMATCHES)
    .map((index) => `  at ${index}: got ${actual.values[index]}, expected ${values[index]}`);
  return [`${name}: ${mismatchIndices.length} of ${values.length} values differ`, ...examples];
}
