// Applies the bounds that conformance/compare/precomputed_bounds.py computed for one output.

/** Returns an error that carries the backend's `status`. Any other error gives the status "error". */
export const createError = (status, message) => Object.assign(new Error(message), { status });

/** Returns the indices of the out-of-bounds elements. `parts` is 2 for complex elements, and otherwise 1. */
function findMismatches(actual, parts, { expected, limits, ties }) {
  // NaN matches NaN and an infinity itself. Against any other value, the error exceeds every limit.
  const getError = (index) => (Object.is(actual[index], expected[index]) ? 0 : Math.abs(actual[index] - expected[index]));
  const isClose = limits
    ? (i) => (parts > 1 ? Math.hypot(getError(2 * i), getError(2 * i + 1)) : getError(i)) <= limits[i]
    : (i) => actual[i] == expected[i] || ties.some(([low, high]) => low[i] <= actual[i] && actual[i] <= high[i]);
  return [...(limits ?? actual).keys()].filter((i) => !isClose(i));
}

/** Whether a slice along one axis is constant, although the reference varies. `limits` has each slice's threshold. */
function hasConstantSlice(actual, parts, [stride, limits]) {
  const first = [];
  const varies = [];
  actual.forEach((x, index) => {
    const slice = Math.floor(index / parts / stride) % limits.length;
    varies[slice] ||= isFinite(x) && Math.abs(x - (first[2 * slice + (index % parts)] ??= x)) > limits[slice];
  });
  return limits.some((range, slice) => range >= 0 && !varies[slice]);
}

/** Whether a row of `ranking` values has a duplicate, although the reference's row has none. */
function hasRepeats(actual, { expected, ranking }) {
  const isDistinct = (values, index) => new Set(Array.from(values.slice(index, index + ranking), Number)).size === ranking;
  return actual.some((_, index) => index % ranking === 0 && isDistinct(expected, index) && !isDistinct(actual, index));
}

/** Whether nearly all near ties differ in one direction, by the rule of conformance/compare/near_ties.py. */
function doTiesFallOneWay(actual, expected, [low, high]) {
  const ties = [...actual.keys()].filter((i) => low[i] != high[i]);
  const directions = [ties.filter((i) => actual[i] < expected[i]), ties.filter((i) => actual[i] > expected[i])];
  return directions.some((moved) => moved.length > 0.9 * ties.length && new Set(moved.map((i) => expected[i])).size > 15);
}

/** Returns a message if more than `maxCount` elements are out of bounds, or a slice or ranking is invalid. */
function findViolation(data, bounds, maxCount = 0) {
  const { expected, where, limits } = bounds;
  const parts = limits?.length < data.length ? 2 : 1;
  const actual = where ? Array.from(data, (x, index) => (where[Math.floor(index / parts)] ? x : expected[index])) : data;
  const mismatches = findMismatches(actual, parts, bounds);
  const first = (values) => values.slice(mismatches[0] * parts, (mismatches[0] + 1) * parts);
  if (mismatches.length > maxCount) {
    return `${mismatches.length} of ${actual.length / parts} elements differ; the first, at ${mismatches[0]}, is ${first(actual)} but should be ${first(expected)}`;
  }
  if (bounds.slices?.some((axis) => hasConstantSlice(actual, parts, axis))) return "a slice is constant, but should vary";
  if (bounds.ties?.some((range) => doTiesFallOneWay(actual, expected, range))) return "near ties all fall one way";
  if (bounds.ranking && hasRepeats(actual, bounds)) return "a ranking names a value twice";
}

/** Throws if `output` mismatches on this kind of `device`. Returns the reason if a match is inconclusive. */
export function checkOutput({ name, kind, shape, rules }, output, device) {
  const { truth, peers, noisy } = rules[device];
  const failIf = (message) => {
    if (message) throw createError("mismatch", `${name}: ${message}`);
  };
  const expectedType = `${kind}[${shape}]`;
  const actualType = output && `${output.kind}[${output.shape}]`;
  failIf(actualType !== expectedType && `is ${actualType ?? "missing"}, not ${expectedType}`);
  const { data } = output;
  // A kernel can give too few values, or leave fractions in a tensor of integers.
  const isValid = data.length === truth.expected.length && (truth.limits || data.every((x) => Number(x) % 1 === 0));
  failIf(isValid ? findViolation(data, truth) : `does not hold the values of ${expectedType}`);
  const differences = peers.map((peer) => findViolation(data, peer));
  failIf(differences[0] && differences.every(Boolean) && `against a plain runtime, ${differences[0]}`);
  if (noisy && findViolation(data, noisy.caps, noisy.most)) return `${name}: many elements are far off, and too noisy to judge`;
}
