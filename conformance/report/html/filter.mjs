// The controls above the matrix: a view by outcome, and a search by name.
import { formatCount, createElement, createMatcher, createSearchBox } from "./dom.mjs";

// Each view's count is of results, not rows, as in the banner.
const VIEWS = [
  { label: "All", tones: ["pass", "absent", "known", "fail"] },
  { label: "Failed", tones: ["fail"] },
  { label: "Known", tones: ["known"] },
  { label: "Unavailable", tones: ["absent"] },
];

// `applyFilter(tones, matches)` shows the results that have one of `tones` and a matching name,
// and returns whether there are any.
export function createFilterBar(counts, opensOnFailures, applyFilter) {
  const countResults = ({ tones }) => tones.reduce((sum, tone) => sum + (counts[tone] ?? 0), 0);
  const views = VIEWS.filter(countResults);
  const [allView, worstView] = views;
  let selectedView = opensOnFailures && (counts.fail || counts.known) ? worstView : allView;

  const note = createElement("p.note", { role: "status" });
  const searchInput = createSearchBox("Filter by case or runtime", update);
  const buttons = views.map((view) => {
    const click = () => {
      selectedView = view;
      update();
    };
    return createElement(
      "button",
      { type: "button", click },
      `${view.label} (${formatCount(countResults(view))})`,
    );
  });

  function update() {
    const matches = createMatcher(searchInput);
    const appliedView = [selectedView, allView].find(({ tones }) => applyFilter(tones, matches));
    const pressedView = appliedView ?? selectedView;
    buttons.forEach((button, index) =>
      button.setAttribute("aria-pressed", views[index] === pressedView),
    );
    note.hidden = appliedView === selectedView;
    note.textContent = appliedView
      ? `Nothing under ${selectedView.label} matches, so these are from All.`
      : "No case or runtime matches.";
  }

  // Clear the search text, and select the view for `tone`.
  function selectTone(tone) {
    searchInput.value = "";
    selectedView = views.findLast(({ tones }) => tones.includes(tone));
    update();
  }

  update();
  const switcher = views.length > 1 && createElement("div.views", { role: "group" }, buttons);
  const element =
    countResults(allView) > 1 && createElement("div.filter", {}, switcher, searchInput);
  return { element, note, selectTone };
}
