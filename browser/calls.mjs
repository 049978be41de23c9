// The RPC server for the supervisor's calls, shared by the browser and Node.

/** An error with a known `kind`: "usage", or a Cause of conformance/errors.py. */
export class ClassifiedError extends Error {
  constructor(kind, message, { stage = null, formerStatus = null } = {}) {
    super(message);
    Object.assign(this, { kind, stage, formerStatus });
  }
}

/** The GPU reported an error for a task that still completed. `result` is what an app would have received. */
export class DeviceReportedError extends Error {
  constructor(message, result) {
    super(message);
    this.result = result;
  }
}

export function getErrorMessage(error) {
  return String(error?.message ?? error).trim();
}

// An invalid length of fewer than 10 digits means a view past the end of its buffer: a bug, not a failed allocation.
const ALLOCATION_FAILURE_PATTERN = /Array buffer allocation failed|Invalid typed array length: \d{10}/;

/**
 * Convert a library's `error` to a ClassifiedError by the first of `rules` that matches its message,
 * or return it unchanged. A rule has `pattern` and `kind`, and optionally `formerStatus` and `messagePrefix`.
 */
export function classifyError(error, rules) {
  if (error instanceof ClassifiedError) return error;
  const message = getErrorMessage(error);
  const allRules = [...rules, { pattern: ALLOCATION_FAILURE_PATTERN, kind: "out-of-memory" }];
  const rule = allRules.find(({ pattern }) => pattern.test(message));
  return rule ? new ClassifiedError(rule.kind, (rule.messagePrefix ?? "") + message, rule) : error;
}

/**
 * Serve calls until "close", which has no reply. The first call is "start", for which `createSession` is called.
 * Every other call names a method of that session. The first "run" loads a model, and later ones reuse it.
 */
export async function serveCalls({ receiveRequest, sendReply, createSession }) {
  const reportStage = (stage) => sendReply({ stage });
  let session;
  for (;;) {
    const request = await receiveRequest();
    if (request.call === "close") return;
    try {
      if (request.call === "start") session = await createSession(request.arguments, reportStage);
      await sendReply({ value: (await session[request.call](request.arguments)) ?? null });
    } catch (error) {
      console.error(error?.stack ?? error);
      const { kind, stage, formerStatus } = error instanceof ClassifiedError ? error : { kind: "error" };
      await sendReply({ error: { kind, stage, former_status: formerStatus, message: getErrorMessage(error) } });
    }
  }
}

const KNOWN_ANSWER_ELEMENT_COUNT = 4096;

/**
 * Throw unless `copyOnDevice` returns its argument after uploading it, copying it and reading it back.
 * The values are random, so that no stale buffer holds them, and are exact in float16.
 */
export async function runKnownAnswerCheck(copyOnDevice, stage) {
  const randomBytes = crypto.getRandomValues(new Uint8Array(KNOWN_ANSWER_ELEMENT_COUNT));
  const expected = Float32Array.from(randomBytes, (byte) => byte + 1);
  let cause;
  try {
    const actual = await copyOnDevice(expected.slice());
    const mismatchCount = expected.filter((value, index) => value !== actual[index]).length;
    if (mismatchCount === 0) return;
    cause = `${mismatchCount} of ${expected.length} copied values came back changed`;
  } catch (error) {
    cause = getErrorMessage(error);
  }
  throw new ClassifiedError("unavailable", `failed its known-answer check: ${cause}`, { stage });
}
