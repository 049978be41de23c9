// The page's results as a report.json. docs/report.md has the format.

/** A backend that the device lacks is no failure, but at least one backend must have run. */
export function hasPassed(rows) {
  const availableRows = rows.filter((row) => row.status !== "unavailable");
  return availableRows.length > 0 && availableRows.every((row) => row.status === "pass");
}

function buildResult(model, row) {
  const { runtime, status, message, stage, sample = 0, gpuCalls = null, renderer, versions, caveats = [] } = row;
  const [name, ...messageParts] = message.split(": ");
  const outcome = {
    pass: { stage: "compare" },
    mismatch: { stage: "compare", outputs: [{ name, status, message: messageParts.join(": ") }] },
    unavailable: { required: false },
    unjudged: { status: "unavailable", stage: "reference", cause: "too-noisy" },
  }[status];
  return {
    case: model,
    runtime,
    browser: "remote",
    flags: row.flags ?? {},
    sample,
    status,
    stage,
    message,
    warnings: caveats,
    gpu_calls: gpuCalls,
    renderer: renderer ?? null,
    // The renderer name is self-reported, so no result of it counts as hardware.
    driver: gpuCalls === null ? null : "unknown",
    versions: { ...versions, user_agent: navigator.userAgent },
    ...outcome,
  };
}

/** Returns `baseReport`, the report that `conformance selftest` wrote, with the results in `rows`. */
export function buildReport(baseReport, rows) {
  const results = rows.map((row) => buildResult(baseReport.model.path, row));
  const hasFailed = results.some(({ status }) => status === "mismatch" || status === "error");
  const { userAgent } = navigator;
  const toRuntimeEntry = ({ runtime, versions, renderer }) => [
    `${runtime}@remote`,
    { versions: versions ?? {}, renderer: renderer ?? null, details: { user_agent: userAgent } },
  ];
  const runtimes = Object.fromEntries(rows.filter((row) => row.status !== "unavailable").map(toRuntimeEntry));
  return {
    ...baseReport,
    verdict: hasPassed(rows) ? "pass" : hasFailed ? "fail" : "incomplete",
    results,
    environment: { ...baseReport.environment, started: new Date(performance.timeOrigin).toISOString(), platform: userAgent, runtimes },
    notes: [`A self-test, as reported by ${userAgent}`],
    finished: true,
  };
}
