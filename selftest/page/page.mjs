// The self-test's page: it checks each backend in a separate frame, and shows the results.

import { createElement } from "./dom.mjs";
import { DOWNLOAD_TIMEOUT_MILLISECONDS } from "./download.mjs";
import { createDownloadError, fetchFile, fetchJson, encodePath } from "./files.mjs";
import { hasPassed, buildReport } from "./report.mjs";

const STATUS_DISPLAY = {
  waiting: ["absent", "Waiting"],
  running: ["absent", "Running…"],
  unchecked: ["absent", "Not checked"],
  pass: ["pass", "Right"],
  mismatch: ["fail", "Wrong"],
  error: ["fail", "Failed"],
  unjudged: ["fail", "Cannot be judged"],
  unavailable: ["absent", "Not on this device"],
};
const getElement = (id) => document.getElementById(id);

/** Tests one backend in a new frame, which has its own copy of the library, so that backends are isolated. */
async function checkInFrame(column, checksums) {
  const frame = createElement("iframe", { hidden: "", srcdoc: '<script type="module" src="page/frame.mjs"></script>' });
  try {
    await new Promise((resolve) => document.body.append(Object.assign(frame, { onload: resolve })));
    if (!frame.contentWindow.check) throw createDownloadError("could not load page/frame.mjs, selftest.mjs or a module that they import");
    return await frame.contentWindow.check(column, checksums);
  } catch (error) {
    if (error?.name === "DownloadError") throw error;
    return { status: "error", stage: "start", message: String(error?.message ?? error) };
  } finally {
    frame.remove();
  }
}

function renderCard({ runtime, status, message, gpuCalls, renderer, caveats = [] }) {
  const [className, label] = STATUS_DISPLAY[status];
  const isIdle = status === "pass" && gpuCalls === 0;
  return createElement(
    `li.card.${className}`,
    { "data-runtime": runtime, "data-status": status },
    createElement("h2", {}, runtime, createElement("span", {}, isIdle ? `${label}, no GPU work` : label)),
    message && createElement("p", {}, message),
    ...caveats.map((caveat) => createElement("p", {}, `Caveat: ${caveat}`)),
    renderer && createElement("p.note", {}, renderer),
  );
}

function showHeadline(className, title, detail) {
  getElement("verdict").className = `card ${className}`;
  getElement("verdict").replaceChildren(createElement("h1", {}, title), createElement("p", {}, detail));
  document.title = title;
}

function showVerdict(model, rows) {
  const listBackends = (className) => rows.filter((row) => STATUS_DISPLAY[row.status][0] === className).map((row) => row.backend);
  const passedBackends = listBackends("pass");
  const failedBackends = listBackends("fail");
  const caveatCount = new Set(rows.flatMap((row) => row.caveats ?? [])).size;
  const suffix = caveatCount ? `, with ${caveatCount} caveat${caveatCount > 1 ? "s" : ""}` : "";
  if (hasPassed(rows)) showHeadline("pass", `Pass${suffix}: ${model}`, "It is right on every listed backend that this device has.");
  else if (failedBackends.length === 0) showHeadline("fail", `Fail: ${model}`, "This device has none of its backends, so nothing ran.");
  else {
    const advice = passedBackends.length > 0 ? `It is right on ${passedBackends.join(", ")}.` : "No backend is right.";
    showHeadline("fail", `Fail: ${model}`, `On this device, do not use ${failedBackends.join(", ")}. ${advice}`);
  }
}

function showDownloadLink(report) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(report, null, 1)], { type: "application/json" }));
  getElement("about").replaceChildren(
    createElement("a.button", { href, download: "selftest-result.json" }, "Download the result"),
    createElement("p.note", {}, "Nothing is sent anywhere. The file holds these results and the name of this browser:"),
    createElement("p.note", {}, navigator.userAgent),
  );
}

/** Checks every backend, and returns the verdict. Throws if a file cannot be downloaded. */
async function checkAllBackends() {
  const { columns, report, checksums } = await fetchJson("page/page.json", undefined, DOWNLOAD_TIMEOUT_MILLISECONDS);
  const rows = columns.map((column) => ({ ...column, status: "waiting" }));
  const renderRows = () => getElement("backends").replaceChildren(...rows.map(renderCard));
  showHeadline("absent", `Testing ${report.model.path}…`, "Keep this page in front until it has finished.");
  try {
    // This finds a broken deployment before any backend runs, and replaces a cached selftest.mjs.
    const paths = new Set([...Object.keys(checksums), "selftest.mjs"]);
    await Promise.all([...paths].map((path) => fetchFile(encodePath(path), checksums[path], DOWNLOAD_TIMEOUT_MILLISECONDS)));
    for (const [index, row] of rows.entries()) {
      row.status = "running";
      renderRows();
      Object.assign(row, await checkInFrame(columns[index], checksums));
    }
  } finally {
    for (const row of rows) if (["waiting", "running"].includes(row.status)) row.status = "unchecked";
    renderRows();
  }
  showVerdict(report.model.path, rows);
  showDownloadLink(buildReport(report, rows));
  return hasPassed(rows) ? "pass" : "fail";
}

async function main() {
  delete document.body.dataset.verdict;
  getElement("about").replaceChildren();
  document.body.dataset.verdict = await checkAllBackends().catch((error) => {
    showHeadline("absent", "No verdict", `The self-test did not finish: ${error.message}`);
    // A reload while offline would replace this page with the browser's error page.
    getElement("about").replaceChildren(createElement("button.button", { click: main }, "Try again"));
    return "incomplete";
  });
}

await main();
