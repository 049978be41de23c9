// Rendering of device.html. Strings from the server are set as text, never as HTML.

const SEE_TERMINAL_ADVICE = "The terminal has the report. You can close this page.";
// Each status is [headline, advice].
const STATUS_BY_VERDICT = {
  pass: ["Passed", SEE_TERMINAL_ADVICE],
  fail: ["Failed", SEE_TERMINAL_ADVICE],
  incomplete: ["Incomplete", `Something could not be checked. ${SEE_TERMINAL_ADVICE}`],
  finished: ["Finished", SEE_TERMINAL_ADVICE],
  stopped: ["Stopped", "The command ended without a verdict. The terminal says why."],
};
const RUNNING_STATUS = ["Running", "Keep this page in front. It may stall while a model runs."];

const getElement = (id) => document.getElementById(id);

export function showStatus(headline, advice) {
  getElement("headline").textContent = headline;
  getElement("advice").textContent = advice;
  document.title = `${headline} - conformance`;
}

export function renderState({
  done: doneCount,
  total: totalCount,
  failed: failedCount,
  last: lastResultText,
  ending: verdict,
  caveat_count: caveatCount,
  not_run: notRunEntries,
  not_run_count: notRunCount,
}) {
  showStatus(...(STATUS_BY_VERDICT[verdict] ?? RUNNING_STATUS));
  if (verdict) document.body.dataset.verdict = verdict;

  // During a search the total is unknown, and the progress bar is indeterminate.
  const isTotalKnown = !verdict && totalCount > doneCount;
  const progressBar = getElement("progress-bar");
  if (verdict) progressBar.value = 1;
  else if (isTotalKnown) progressBar.value = doneCount / totalCount;
  else progressBar.removeAttribute("value");

  const progressLabel = isTotalKnown
    ? `${doneCount} of ${totalCount} results`
    : `${doneCount} result${doneCount === 1 ? "" : "s"}`;
  const countLabels = [progressLabel, `${failedCount} failed`];
  if (notRunCount) countLabels.push(`${notRunCount} not run`);
  if (caveatCount) countLabels.push(`${caveatCount} caveat${caveatCount === 1 ? "" : "s"}`);
  getElement("counts").textContent = doneCount || totalCount ? countLabels.join(", ") : "";

  const notRunLines = notRunEntries.map((entry) => `Not run: ${entry}`);
  if (notRunCount > notRunEntries.length) notRunLines.push(`and ${notRunCount - notRunEntries.length} more`);
  getElement("not-run").innerText = notRunLines.join("\n");
  getElement("last").textContent = lastResultText;
  getElement("progress-section").hidden = false;
}

let wakeLock = null;
let isWakeLockEnabled = false;

export function setWakeLockEnabled(isEnabled) {
  if (isEnabled === isWakeLockEnabled) return;
  isWakeLockEnabled = isEnabled;
  updateWakeLock();
}

async function updateWakeLock() {
  if (isWakeLockEnabled && !document.hidden && wakeLock?.released !== false) {
    wakeLock = await navigator.wakeLock?.request("screen").catch(() => null);
  }
  if (!isWakeLockEnabled) wakeLock?.release();
  getElement("wake-lock-status").textContent = describeWakeLock();
}

function describeWakeLock() {
  if (!isWakeLockEnabled) return "";
  if (wakeLock) return "The screen is kept awake.";
  return navigator.wakeLock ? "Tap here to keep the screen awake." : "Do not let the screen lock.";
}

// A hidden page loses its wake lock, and Safari may grant one only after a tap.
for (const eventType of ["visibilitychange", "pointerup"]) document.addEventListener(eventType, updateWakeLock);
