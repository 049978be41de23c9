// Cards for failures and for unavailable results.
import { formatCount, createElement, createPager, createSection, createTable } from "./dom.mjs";
import { renderPictures } from "./pictures.mjs";

const CARD_PAGE_SIZE = 20;

function renderLink({ words: label, href }) {
  return href
    ? createElement("a", { href, rel: "noreferrer" }, label)
    : createElement("span", {}, label);
}

function renderCulprit({ op, node, source, blame, message, files, confirmed }) {
  const confirmation = confirmed
    ? "The reproducer was run, and it fails."
    : "It was not seen to fail.";
  return createElement(
    "div.culprit",
    {},
    createElement(
      "p.accused",
      {},
      createElement("span.label", {}, "Culprit"),
      createElement("strong", {}, op),
      source && [" at ", createElement("code", {}, source)],
      blame && [", a fault in ", createElement("strong", {}, blame)],
    ),
    message && createElement("p", {}, message),
    node && createElement("p.note", {}, "Node ", createElement("code", {}, node)),
    files.length > 0 &&
      createElement(
        "p.links",
        {},
        files.map(renderLink),
        confirmed !== null && createElement("span.note", {}, confirmation),
      ),
  );
}

function renderOutput({ name, message, worst, picture }) {
  const rows = worst.map((cells) =>
    createElement(
      "tr",
      {},
      cells.map((cell) => createElement("td", {}, cell)),
    ),
  );
  const headers = ["Worst at", "Expected", "Actual"];
  return createElement(
    "div.output",
    {},
    createElement("p", {}, createElement("code", {}, name), " ", message),
    createElement(
      "div.evidence",
      {},
      picture && renderPicturesOrError(picture),
      rows.length > 0 && createTable("worst", headers, createElement("tbody", {}, rows)),
    ),
  );
}

// `picture` is the only value that is copied from report.json to the page without validation.
function renderPicturesOrError(picture) {
  try {
    return renderPictures(picture);
  } catch {
    return createElement("p.note", {}, "The picture in report.json cannot be read.");
  }
}

function renderCard(finding, onBack) {
  const { outputs = [], culprits = [], links = [], facts = [], costs = [], more = [] } = finding;
  const remarks = [...facts, ...costs, ...more].map((remark) => createElement("span", {}, remark));
  const footer = [...links.map(renderLink), ...remarks];
  return createElement(
    `article.card.${finding.tone}`,
    { tabindex: -1 },
    createElement(
      "div.heading",
      {},
      createElement(
        "h3",
        {},
        createElement(`span.mark.${finding.tone}`, {}, finding.mark),
        createElement(
          "span",
          {},
          finding.case,
          createElement("span.quiet", {}, " on "),
          finding.where,
        ),
        finding.setting && createElement("span.setting", {}, finding.setting),
      ),
      onBack && createElement("button.note", { type: "button", click: onBack }, "Back to its cell"),
    ),
    finding.reason && createElement("p.reason", {}, finding.reason),
    culprits.map(renderCulprit),
    finding.explanation && createElement("p.explanation", {}, finding.explanation),
    finding.remark && createElement("p.remark", {}, finding.remark),
    outputs.map(renderOutput),
    finding.message && createElement("pre", {}, finding.message),
    footer.length > 0 && createElement("p.links.note", {}, footer),
  );
}

export function createFindingsView({ findings, alike: omittedProbeCount }) {
  const cardCache = new Map();
  // Keyed by card index: a function that renders a cell linking to the card, and the cell from
  // which the card was last opened.
  const cellBuilders = new Map();
  const originCells = new Map();

  function getCard(finding) {
    if (!cardCache.has(finding)) {
      const cardIndex = findings.indexOf(finding);
      cardCache.set(
        finding,
        renderCard(finding, cellBuilders.has(cardIndex) && (() => focusOriginCell(cardIndex))),
      );
    }
    return cardCache.get(finding);
  }

  function registerCellBuilder(cardIndex, buildCell) {
    if (!cellBuilders.has(cardIndex)) cellBuilders.set(cardIndex, buildCell);
  }

  function focusOriginCell(cardIndex) {
    const findCell = () => document.querySelector(`[data-card="${cardIndex}"]`);
    let cell = originCells.get(cardIndex)?.isConnected ? originCells.get(cardIndex) : findCell();
    if (!cell) {
      cellBuilders.get(cardIndex)();
      cell = findCell();
    }
    cell.scrollIntoView({ block: "center", inline: "center" });
    cell.focus({ preventScroll: true });
  }

  const groups = [
    ["fail", "failures", "Failures"],
    ["known", "known-failures", "Known failures"],
    ["absent", "unavailable", "Unavailable"],
  ].map(([tone, id, title]) => {
    const groupFindings = findings.filter((finding) => finding.tone === tone);
    const container = createElement("div");
    const { button, show } = createPager(container, CARD_PAGE_SIZE, getCard);
    return {
      tone,
      groupFindings,
      container,
      show,
      element: createSection(id, title, container, button),
    };
  });
  const formattedCount = formatCount(omittedProbeCount);
  const omittedProbesNote = `Failing probes that are only in the chart: ${formattedCount}.`;
  if (omittedProbeCount) {
    const firstGroup = groups.find(({ groupFindings }) => groupFindings.length);
    firstGroup?.element.append(createElement("p.note", {}, omittedProbesNote));
  }

  function filter(matches) {
    for (const { groupFindings, show, element } of groups) {
      const matchingFindings = groupFindings.filter((finding) =>
        matches(`${finding.case} ${finding.where}`),
      );
      show(matchingFindings);
      element.hidden = !matchingFindings.length;
    }
  }

  function reveal(cardIndex, origin) {
    originCells.set(cardIndex, origin);
    const element = getCard(findings[cardIndex]);
    const group = groups.find(({ tone }) => tone === findings[cardIndex].tone);
    group.element.hidden = false;
    if (!element.isConnected) group.container.prepend(element);
    element.scrollIntoView();
    element.focus({ preventScroll: true });
  }

  return { elements: groups.map(({ element }) => element), filter, reveal, registerCellBuilder };
}
