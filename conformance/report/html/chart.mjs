// Charts of a sweep or a bisection: error against size or version, one lane for each runtime.
import { createList, createElement, onResize, createSection, createSvgElement } from "./dom.mjs";

const CHART = { left: 84, rightMargin: 10, top: 46, band: 26, scale: 110, foot: 34 };
const MIN_EXPONENT = -6;
const MAX_EXPONENT = 9;
const LOG_AXIS_MIN_RATIO = 30;
const CHARACTER_WIDTH = 7.5;
const CIRCLE_PATH = "M-3,0a3,3 0 1 0 6,0a3,3 0 1 0 -6,0";
// Markers differ in shape, so the chart is readable without distinguishing colors.
const MARKERS = {
  pass: { label: "pass", path: CIRCLE_PATH },
  idle: { label: "pass without the GPU", path: CIRCLE_PATH },
  fail: { label: "failure", path: "M-3.5,-3.5l7,7m0,-7l-7,7" },
  known: { label: "known failure", path: "M0,-4.5l4.5,4.5l-4.5,4.5l-4.5,-4.5z" },
};

function renderMarker(kind, x, y, tooltip) {
  const attributes = { class: `point ${kind}`, d: MARKERS[kind].path };
  const title = tooltip && createSvgElement("title", {}, tooltip);
  return createSvgElement("path", { ...attributes, transform: `translate(${x},${y})` }, title);
}

function computeLinearTicks(first, last) {
  const minStep = Math.max(1, (last - first) / 8);
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= minStep);
  const ticks = [];
  for (let value = Math.ceil(first / step) * step; value <= last; value += step) ticks.push(value);
  return ticks;
}

// The scale is ordinal for versions. For sizes it is linear, or logarithmic over a wide range.
function buildXAxis(probed, width) {
  const first = probed[0];
  const last = probed.at(-1);
  let transform = (value) => probed.indexOf(value);
  let ticks = probed;
  if (typeof first === "number" && last > LOG_AXIS_MIN_RATIO * Math.max(first, 1)) {
    transform = (value) => Math.log(Math.max(value, 0.5));
    const powers = Array.from({ length: Math.log2(last) + 1 }, (_, exponent) => 2 ** exponent);
    ticks = powers.filter((value) => value >= first);
  } else if (typeof first === "number") {
    transform = (value) => value;
    ticks = computeLinearTicks(first, last);
  }
  const span = transform(last) - transform(first);
  const normalize = (value) => (span ? (transform(value) - transform(first)) / span : 0.5);
  const margin = 16;
  const right = width - CHART.rightMargin;
  const x = (value) => CHART.left + margin + normalize(value) * (right - CHART.left - 2 * margin);
  return { x, ticks, width, right };
}

// A logarithmic scale of the error ratio (error / tolerance), with a band below it for exact
// matches and a band above it for unbounded errors.
function buildYAxis(lanes) {
  const errorRatios = lanes
    .flatMap(([, points]) => points.map((point) => point?.[1]))
    .filter(Boolean);
  const exponents = errorRatios.map(Math.log10);
  const minExponent = Math.max(
    MIN_EXPONENT,
    Math.floor(exponents.reduce((a, b) => Math.min(a, b), -1)),
  );
  const maxExponent = Math.min(
    MAX_EXPONENT,
    Math.ceil(exponents.reduce((a, b) => Math.max(a, b), 1)),
  );
  const height = errorRatios.length ? CHART.scale : 0;
  const unboundedY = CHART.top + CHART.band / 2;
  const exactY = unboundedY + height + 2 * CHART.band;
  const exponentToY = (exponent) => {
    const clamped = Math.min(maxExponent, Math.max(minExponent, exponent));
    return (
      unboundedY + CHART.band + ((maxExponent - clamped) / (maxExponent - minExponent)) * height
    );
  };
  const ticks = [
    [unboundedY, "beyond any"],
    [exactY, "exact"],
  ];
  const stride = Math.ceil((maxExponent - minExponent) / 5);
  for (let exponent = minExponent; height && exponent <= maxExponent; exponent++) {
    const label = Math.abs(exponent) < 4 ? String(Number(`1e${exponent}`)) : `1e${exponent}`;
    if (exponent && exponent % stride === 0) ticks.push([exponentToY(exponent), `${label}\u00d7`]);
  }
  function y([kind, errorRatio]) {
    if (errorRatio) return exponentToY(Math.log10(errorRatio));
    return errorRatio === 0 || kind === "pass" || kind === "idle" ? exactY : unboundedY;
  }
  return { y, ticks, toleranceY: exponentToY(0), bottom: exactY + CHART.band / 2 };
}

// Return the center closest to `x` at which `label` fits within the chart's `width`.
function clampLabelCenter(x, label, width) {
  const halfWidth = (label.length * CHARACTER_WIDTH) / 2;
  return Math.max(halfWidth, Math.min(x, width - halfWidth));
}

// Scan `labels` from left to right, and drop each that overlaps the last one retained.
function dropOverlappingLabels(labels) {
  let occupiedUntil = -Infinity;
  return labels.filter(({ x, label }) => {
    const halfWidth = (label.length * CHARACTER_WIDTH) / 2 + 5;
    if (x - halfWidth < occupiedUntil) return false;
    occupiedUntil = x + halfWidth;
    return true;
  });
}

function renderGridLine(className, y, label, right) {
  return [
    createSvgElement("line", { class: className, x1: CHART.left, x2: right, y1: y, y2: y }),
    createSvgElement("text", { class: `level ${className}`, x: CHART.left - 8, y: y + 4 }, label),
  ];
}

function renderThresholds(thresholds, probed, { x, width }, bottom) {
  const positioned = thresholds.map(({ ends: bounds, verdict }) => {
    const [below, above] = bounds.map((bound) =>
      x(probed.find((value) => String(value) === bound)),
    );
    const between = (below + above) / 2;
    const label = bounds.join(" \u2192 ");
    return { between, x: clampLabelCenter(between, label, width), verdict, label };
  });
  const visible = positioned.filter((mark) => Number.isFinite(mark.x)).sort((a, b) => a.x - b.x);
  // Labels use up to two tiers. Verdict changes have priority for the lower one.
  const lowerTier = dropOverlappingLabels(visible.filter(({ verdict }) => verdict));
  const remaining = visible.filter((mark) => !lowerTier.includes(mark));
  const tiers = lowerTier.length
    ? [lowerTier, dropOverlappingLabels(remaining)]
    : [dropOverlappingLabels(remaining)];
  return visible.map((mark) => {
    const tier = tiers.findIndex((labels) => labels.includes(mark));
    const top = CHART.top - 4 - 15 * Math.max(tier, 0);
    return createSvgElement(
      "g",
      { class: mark.verdict ? "threshold verdict" : "threshold" },
      createSvgElement("line", { x1: mark.between, x2: mark.between, y1: top, y2: bottom }),
      tier >= 0 && createSvgElement("text", { x: mark.x, y: top - 4 }, mark.label),
    );
  });
}

function renderLane([runtimeColumn, points], { axis, probed, thresholds }, xAxis, yAxis) {
  const { x, ticks, right } = xAxis;
  const { bottom } = yAxis;
  const labels = dropOverlappingLabels(
    ticks.map((value) => ({
      x: clampLabelCenter(x(value), `${value}`, xAxis.width),
      label: `${value}`,
    })),
  );
  const viewBox = `0 0 ${xAxis.width} ${bottom + CHART.foot}`;
  const width = right - CHART.left;
  const height = yAxis.toleranceY - CHART.top;
  function renderPoint(point, value) {
    const [kind, , label] = point;
    return renderMarker(kind, x(value), yAxis.y(point), `${axis}=${value}: ${label}`);
  }
  const chart = createSvgElement(
    "svg",
    { viewBox, role: "img", "aria-label": `Error on ${runtimeColumn} against ${axis}` },
    createSvgElement("rect", { class: "too-large", x: CHART.left, y: CHART.top, width, height }),
    yAxis.ticks.map(([y, label]) => renderGridLine("rule", y, label, right)),
    renderGridLine("tolerance", yAxis.toleranceY, "tolerance", right),
    labels.map(({ x: labelX, label }) =>
      createSvgElement("text", { class: "tick", x: labelX, y: bottom + 16 }, label),
    ),
    createSvgElement("text", { class: "level", x: CHART.left - 8, y: bottom + 16 }, axis),
    renderThresholds(
      thresholds.filter((threshold) => threshold.row === runtimeColumn),
      probed,
      xAxis,
      bottom,
    ),
    points.map((point, index) => point && renderPoint(point, probed[index])),
  );
  return createElement("div.lane", {}, createElement("h4", {}, runtimeColumn), chart);
}

// Lanes are redrawn at the container's width, so that they fit on a narrow screen.
function renderLanes(search) {
  const container = createElement("div.lanes");
  const yAxis = buildYAxis(search.lanes);
  let width = 0;
  onResize(() => {
    if (container.clientWidth === width) return;
    width = container.clientWidth;
    const xAxis = buildXAxis(search.probed, width);
    container.replaceChildren(
      ...search.lanes.map((laneData) => renderLane(laneData, search, xAxis, yAxis)),
    );
  });
  return container;
}

function renderSearchCard(search) {
  const usedKinds = new Set(
    search.lanes.flatMap(([, points]) => points.map((point) => point?.[0])),
  );
  const legend = Object.entries(MARKERS)
    .filter(([kind]) => usedKinds.has(kind))
    .map(([kind, { label }]) =>
      createElement(
        "span",
        {},
        createSvgElement("svg", { viewBox: "-6 -6 12 12" }, renderMarker(kind, 0, 0)),
        label,
      ),
    );
  const thresholdEntries = search.thresholds.map(({ headline, explanation }) => [
    createElement("strong", {}, headline),
    createElement("p", {}, explanation),
  ]);
  return createElement(
    "article.card.search",
    {},
    createElement("h3", {}, search.title),
    createElement(
      "p.key",
      {},
      createElement("span", {}, "The largest error, as a multiple of its tolerance:"),
      legend,
    ),
    renderLanes(search),
    createElement("h4", {}, "Thresholds"),
    createList(thresholdEntries.length ? thresholdEntries : ["None among the probes."]),
    search.ranges.length > 0 && [
      createElement("h4", {}, "Failing ranges"),
      createList(search.ranges),
    ],
    createElement("h4", {}, "Coverage"),
    createElement("p.note", {}, search.coverage.join(" ")),
  );
}

export function renderSearches({ searches }) {
  const axes = [...new Set(searches.map(({ axis }) => axis))].join(", ");
  return createSection("searches", `Error against ${axes}`, searches.map(renderSearchCard));
}
