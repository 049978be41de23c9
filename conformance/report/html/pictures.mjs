// Rendering of the thumbnails that conformance/compare/thumbnail.py encodes.
import { formatCount, createElement } from "./dom.mjs";

const LEVEL_ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
const MAX_LEVEL = LEVEL_ALPHABET.length - 1;
const PICTURE_PIXELS = 192;
const MAX_CELL_PIXELS = 48;
const MIN_SIDE_PIXELS = 64;
const OVERSAMPLING = 2;
// Zero is black, positive is blue and negative is gold, which color-blind users can distinguish.
const POSITIVE_COLORS = [
  [0, 0, 0],
  [24, 72, 160],
  [56, 152, 232],
  [184, 228, 255],
];
const NEGATIVE_COLORS = [
  [0, 0, 0],
  [110, 76, 8],
  [200, 152, 32],
  [255, 228, 140],
];
const ERROR_COLORS = [
  [244, 170, 110],
  [232, 104, 36],
  [190, 40, 16],
];
// Each non-finite value has a distinct stroke pattern in addition to its fill color.
const NON_FINITE_STYLES = {
  "*": {
    label: "NaN",
    fill: "#e619e6",
    strokes: [
      [0.2, 0.2, 0.8, 0.8],
      [0.2, 0.8, 0.8, 0.2],
    ],
  },
  "+": {
    label: "+\u221e",
    fill: "#fff",
    strokes: [
      [0.1, 0.5, 0.9, 0.5],
      [0.5, 0.1, 0.5, 0.9],
    ],
  },
  "~": { label: "\u2212\u221e", fill: "#fff", strokes: [[0.1, 0.5, 0.9, 0.5]] },
};

function interpolateColor(stops, fraction) {
  const position = fraction * (stops.length - 1);
  const index = Math.min(Math.floor(position), stops.length - 2);
  const mixed = stops[index].map(
    (from, channel) => from + (stops[index + 1][channel] - from) * (position - index),
  );
  return `rgb(${mixed.map(Math.round).join(" ")})`;
}

function buildValuePalette({ low, high }) {
  // A nonzero constant tensor gets full intensity, because black denotes zero.
  if (low === high && low)
    return [...LEVEL_ALPHABET].map(() =>
      interpolateColor(low > 0 ? POSITIVE_COLORS : NEGATIVE_COLORS, 1),
    );
  const spansZero = low < 0 && high >= 0;
  const zeroLevel = spansZero ? Math.round(MAX_LEVEL / (1 - high / low)) : high < 0 ? MAX_LEVEL : 0;
  const maxDistance = Math.max(zeroLevel, MAX_LEVEL - zeroLevel);
  return [...LEVEL_ALPHABET].map((_, level) =>
    interpolateColor(
      level < zeroLevel ? NEGATIVE_COLORS : POSITIVE_COLORS,
      Math.abs(level - zeroLevel) / maxDistance,
    ),
  );
}

function drawHeatmap(encodedCells, width, height, [cellWidth, cellHeight], colors) {
  const scaledWidth = cellWidth * OVERSAMPLING;
  const scaledHeight = cellHeight * OVERSAMPLING;
  const canvas = createElement("canvas", {
    width: width * scaledWidth,
    height: height * scaledHeight,
  });
  canvas.style.width = `${width * cellWidth}px`;
  const context = canvas.getContext("2d");
  context.lineWidth = Math.max(1.5, scaledWidth / 12);
  [...encodedCells].forEach((symbol, index) => {
    const x = (index % width) * scaledWidth;
    const y = Math.floor(index / width) * scaledHeight;
    context.fillStyle =
      NON_FINITE_STYLES[symbol]?.fill ?? colors[LEVEL_ALPHABET.indexOf(symbol)] ?? "transparent";
    context.fillRect(x, y, scaledWidth, scaledHeight);
    for (const [x1, y1, x2, y2] of NON_FINITE_STYLES[symbol]?.strokes ?? []) {
      context.beginPath();
      context.moveTo(x + x1 * scaledWidth, y + y1 * scaledHeight);
      context.lineTo(x + x2 * scaledWidth, y + y2 * scaledHeight);
      context.stroke();
    }
  });
  return canvas;
}

function computeCellSize({ width, height }) {
  const getMaxSize = (cellCount) =>
    Math.min(MAX_CELL_PIXELS, Math.floor(PICTURE_PIXELS / cellCount));
  const maxWidth = getMaxSize(width);
  const maxHeight = getMaxSize(height);
  const side = Math.min(maxWidth, maxHeight);
  const getStretchedSize = (cellCount) => Math.max(side, Math.ceil(MIN_SIDE_PIXELS / cellCount));
  return [
    Math.min(maxWidth, getStretchedSize(width)),
    Math.min(maxHeight, getStretchedSize(height)),
  ];
}

function renderColorScale(from, colors, to) {
  const bar = createElement("span.ramp");
  bar.style.background = `linear-gradient(to right, ${colors.join(",")})`;
  const formatRounded = (value) => String(Number(value.toPrecision(4)));
  // Show the exact bounds if they are equal to four digits, as large integers can be.
  const boundLabels =
    formatRounded(from) === formatRounded(to)
      ? [from, to].map(String)
      : [from, to].map(formatRounded);
  return [boundLabels[0], bar, boundLabels[1]];
}

function describeLayout({ shape, view: [rows, columns], width, height }) {
  const wrapped = rows === 1 && height > 1 ? ", wrapped into rows" : "";
  const isFolded = rows > 1 && shape.filter((length) => length !== 1).length > 2;
  const folded = isFolded ? `, as ${formatCount(rows)} \u00d7 ${formatCount(columns)}` : "";
  const pooled = rows * columns > width * height ? " Each cell shows its worst element." : "";
  if (!shape.length) return "A scalar.";
  return `Shape [${shape.join(", ")}]${wrapped}${folded}.${pooled}`;
}

export function renderPictures(picture) {
  const { width, height, low, high } = picture;
  const valuePalette = buildValuePalette(picture);
  const errorPalette = [...LEVEL_ALPHABET].map((_, level) =>
    interpolateColor(ERROR_COLORS, level / MAX_LEVEL),
  );
  const planes = Object.entries({
    expected: valuePalette,
    actual: valuePalette,
    error: errorPalette,
  });
  const renderFigure = ([name, colors]) => {
    const canvas = drawHeatmap(picture[name], width, height, computeCellSize(picture), colors);
    canvas.setAttribute("role", "img");
    canvas.setAttribute("aria-label", name);
    return createElement("figure", {}, createElement("figcaption", {}, name), canvas);
  };
  const encodedCells = picture.expected + picture.actual + picture.error;
  const nonFiniteLegend = Object.entries(NON_FINITE_STYLES)
    .filter(([symbol]) => encodedCells.includes(symbol))
    .map(([symbol, { label }]) =>
      createElement("span", {}, drawHeatmap(symbol, 1, 1, [12, 12], []), label),
    );
  const maxError = picture.largest_error;
  return createElement(
    "div.pictures",
    {},
    createElement("div.planes", {}, planes.map(renderFigure)),
    createElement(
      "p.key",
      {},
      createElement(
        "span",
        {},
        "value ",
        low === high ? String(low) : renderColorScale(low, valuePalette, high),
      ),
      maxError > 0 &&
        createElement("span", {}, "error ", renderColorScale(0, errorPalette, maxError)),
      nonFiniteLegend,
    ),
    createElement("p.note", {}, describeLayout(picture)),
  );
}
