// Results by case and runtime.
import { renderCostLine } from "./costs.mjs";
import { createElement, onResize, createPager, createSection, createTable } from "./dom.mjs";
import { createFilterBar } from "./filter.mjs";

const ROW_PAGE_SIZE = 100;
// A matrix with more rows than this is initially filtered to its failures.
const MAX_UNFILTERED_ROWS = 25;

// A click reveals the result's card if it has one, and otherwise calls the optional `toggleCost`.
function renderStatus([label, tone, cardIndex], findings, toggleCost) {
  const classes = `mark.${label.endsWith("*") ? "idle" : tone}`;
  if (cardIndex !== null) {
    const click = ({ currentTarget }) => findings.reveal(cardIndex, currentTarget);
    const attributes = {
      type: "button",
      title: "Go to the details",
      "data-card": cardIndex,
      click,
    };
    return createElement(`button.${classes}`, attributes, label);
  }
  if (!toggleCost) return createElement(`span.${classes}`, {}, label);
  const attributes = { type: "button", title: "Show the cost", "aria-expanded": false };
  return createElement(`button.${classes}`, { ...attributes, click: toggleCost }, label);
}

// Return a click listener that toggles a cost row under the row of the clicked cell.
function createCostToggle(renderCost) {
  let costRow = null;
  return ({ currentTarget: button }) => {
    const row = button.closest("tr");
    costRow ??= createElement(
      "tr.cost",
      {},
      createElement("td", { colspan: row.cells.length }, renderCost()),
    );
    if (costRow.isConnected) costRow.remove();
    else row.after(costRow);
    button.setAttribute("aria-expanded", costRow.isConnected);
  };
}

function createGrid({ title, columns, rows }, content, findings) {
  const columnIndices = [...columns.keys()];
  const isAvailable = (entry) => entry && entry[1] !== "absent";
  const hasRun = columnIndices.map((index) => rows.some(([, cells]) => isAvailable(cells[index])));
  let visibleColumns = [];

  function renderCell(entry, column) {
    if (!entry) return createElement("td");
    const cost = content.costs[entry[3]];
    const toggleCost = cost && createCostToggle(() => renderCostLine(cost, content.software_gpu));
    return createElement(
      "td",
      { "data-column": column },
      renderStatus(entry, findings, toggleCost),
    );
  }

  const body = createElement("tbody");
  const { button, show, renderThrough } = createPager(body, ROW_PAGE_SIZE, ([label, cells]) => {
    const marks = visibleColumns.map((index) => renderCell(cells[index], columns[index]));
    return createElement("tr", {}, createElement("th", { scope: "row" }, label), marks);
  });
  const container = createTable(
    "matrix",
    [["Case", title && createElement("span.setting", {}, title)]],
    body,
  );
  const [corner] = container.querySelectorAll("th");
  const hint = createElement("p.note.sideways", {}, "Scroll sideways for more columns.");
  const element = createElement("div.grid", {}, hint, container, button);

  // Headers can stick to the viewport only while the table needs no scroll container.
  function updateLayout() {
    element.classList.toggle("wide", container.scrollWidth > container.clientWidth);
  }
  onResize(updateLayout);

  function filter(tones, matches) {
    const isMatch = ([label, cells], index) =>
      cells[index] && tones.includes(cells[index][1]) && matches(`${label} ${columns[index]}`);
    const matchingRows = rows.filter((row) => columnIndices.some((index) => isMatch(row, index)));
    const matchingColumns = columnIndices.filter((index) =>
      matchingRows.some((row) => isMatch(row, index)),
    );
    // The column of a runtime that never ran is all n/a, so show it only if the filter selects it.
    const areAllUnavailable = matchingColumns.every((index) => !hasRun[index]);
    const isRequested = (index) =>
      areAllUnavailable ||
      tones.length === 1 ||
      matchingRows.some((row) => isMatch(row, index) && !matches(row[0]));
    const unavailableColumns = matchingColumns.filter(
      (index) => !hasRun[index] && isRequested(index),
    );
    visibleColumns = columnIndices.filter(
      (index) => hasRun[index] || unavailableColumns.includes(index),
    );
    const headings = visibleColumns.map((index) =>
      createElement("th", { scope: "col" }, columns[index]),
    );
    corner.parentElement.replaceChildren(corner, ...headings);
    show(matchingRows);
    element.hidden = !matchingRows.length;
    updateLayout();
    return matchingRows.length > 0;
  }
  return { element, filter, rows, renderThrough };
}

export function renderMatrices(content, findings) {
  const grids = content.matrices.map((matrix) => createGrid(matrix, content, findings));
  for (const { rows, renderThrough } of grids) {
    for (const row of rows) {
      for (const [, tone, cardIndex] of row[1].filter(Boolean)) {
        findings.registerCellBuilder(cardIndex, () => {
          filterControls.selectTone(tone);
          renderThrough(row);
        });
      }
    }
  }
  const rowCount = grids.reduce((sum, { rows }) => sum + rows.length, 0);
  const filterControls = createFilterBar(
    content.counts,
    rowCount > MAX_UNFILTERED_ROWS,
    (tones, matches) => {
      findings.filter(matches);
      return grids.map(({ filter }) => filter(tones, matches)).some(Boolean);
    },
  );
  const { legend } = content;
  const legendEntries = legend.map(([label, meaning]) =>
    createElement("span", {}, createElement("b", {}, label), meaning),
  );
  if (content.costs.length)
    legendEntries.push(createElement("span", {}, "Click a result for its cost."));
  return createSection(
    "results",
    "Results",
    filterControls.element,
    filterControls.note,
    grids.map(({ element }) => element),
    legendEntries.length > 0 && createElement("p.key", {}, legendEntries),
  );
}

export function renderListing({ title, head: headers, rows }, findings) {
  const body = createElement("tbody");
  const { button, show, renderThrough } = createPager(
    body,
    ROW_PAGE_SIZE,
    ([label, status, ...otherCells]) => {
      const cells = [renderStatus(status, findings), ...otherCells].map((cell) =>
        createElement("td", {}, cell),
      );
      return createElement("tr", {}, createElement("th", { scope: "row" }, label), cells);
    },
  );
  show(rows);
  for (const row of rows) findings.registerCellBuilder(row[1][2], () => renderThrough(row));
  return createSection(
    "results",
    title,
    createElement("div.grid", {}, createTable("listing", headers, body), button),
  );
}
