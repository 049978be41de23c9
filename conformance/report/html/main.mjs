// The entry point, which renders the embedded JSON as the page.
import { renderSearches } from "./chart.mjs";
import { renderCosts } from "./costs.mjs";
import { createElement, createPager, createSection } from "./dom.mjs";
import { createFindingsView } from "./findings.mjs";
import { renderListing, renderMatrices } from "./matrix.mjs";

const INITIAL_NOTE_COUNT = 5;
const INITIAL_STRICTNESS_COUNT = 12;
const NOTE_PAGE_SIZE = 200;
const VERDICT_ICONS = { pass: "\u2713", fail: "\u2715", known: "!" };

function renderCommand(command) {
  const code = createElement("code", {}, command);
  async function click({ target }) {
    // Select the text too, so that the user can copy it if clipboard access is denied.
    getSelection().selectAllChildren(code);
    const copied = navigator.clipboard?.writeText(command).then(
      () => true,
      () => false,
    );
    target.textContent = (await copied) ? "Copied" : "Selected";
  }
  return createElement(
    "div.command",
    {},
    code,
    createElement("button", { type: "button", click }, "Copy"),
  );
}

function renderBanner({ command, verdict, tone, tally, subject, started, steps }) {
  const startTime = started.replace("T", " ").replace("+00:00", " UTC");
  const headline = createElement("h1", {}, createElement("b", {}, verdict), ` ${tally}`);
  return createElement(
    `header.${tone}`,
    {},
    createElement(
      "p.origin",
      {},
      createElement("span", {}, createElement("b", {}, "conformance"), ` ${command}`),
      startTime,
    ),
    createElement(
      "div.banner",
      {},
      createElement(
        "div.verdict",
        {},
        createElement("span.sign", { "aria-hidden": true }, VERDICT_ICONS[tone]),
        createElement(
          "div",
          {},
          headline,
          subject.map((line) => createElement("p", {}, line)),
        ),
      ),
      createSection(
        "next",
        "What to do next",
        steps.map((step) => [
          createElement("p", {}, step.words),
          step.command && renderCommand(step.command),
        ]),
      ),
    ),
  );
}

function renderNotes([title, entries], initialCount = INITIAL_NOTE_COUNT) {
  const list = createElement("ul.plain");
  const renderItem = (entry) => createElement("li", {}, entry);
  const { button, show } = createPager(list, NOTE_PAGE_SIZE, renderItem, initialCount);
  show(entries);
  return createSection(
    title.toLowerCase().replaceAll(" ", "-"),
    title,
    createElement("div.card", {}, list, button),
  );
}

function renderEnvironment(allEntries) {
  const groups = [...new Set(allEntries.map(([group]) => group))].map((title) => {
    const groupEntries = allEntries.filter(([group]) => group === title);
    const entries = groupEntries.map(([, name, value]) => [
      createElement("dt", {}, name),
      createElement("dd", {}, value),
    ]);
    return [createElement("h4", {}, title), createElement("dl", {}, entries)];
  });
  return createSection("environment", "Environment", createElement("div.card", {}, groups));
}

function renderPage(content) {
  const findings = createFindingsView(content);
  const matrix = content.matrices.length > 0 && renderMatrices(content, findings);
  const listing = content.listing && renderListing(content.listing, findings);
  // Render the cards after the tables: a card has a back button only if a cell links to it.
  findings.filter(() => true);
  const strictness =
    content.strictness.length > 0 &&
    renderNotes(["How strict the pass was", content.strictness], INITIAL_STRICTNESS_COUNT);
  const hasPassed = content.tone === "pass";
  const omissionNote = `To stay small, this page leaves out ${content.left_out.join("; ")}. `;
  const jsonLink = createElement("a", { href: "report.json" }, "report.json");
  return createElement(
    "main",
    {},
    renderBanner(content),
    content.left_out.length > 0 &&
      createElement("p.left-out", {}, omissionNote, jsonLink, " has everything."),
    hasPassed && strictness,
    matrix,
    listing,
    content.searches.length > 0 && renderSearches(content),
    findings.elements,
    !hasPassed && strictness,
    content.sections.map((notes) => renderNotes(notes)),
    content.costs.length > 0 && renderCosts(content),
    content.environment.length > 0 && renderEnvironment(content.environment),
  );
}

const embeddedContent = JSON.parse(document.getElementById("content").textContent);
document.querySelector("main").replaceWith(renderPage(embeddedContent));
dispatchEvent(new Event("resize"));
