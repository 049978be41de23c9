// The cost of each result: model size, timings and leaked tensors.
import { createElement, createMatcher, createPager } from "./dom.mjs";
import { createSearchBox, createSection, formatCount } from "./dom.mjs";

const COST_PAGE_SIZE = 100;

export function renderCostLine([heading, costText, isOnSoftwareGpu], caveat) {
  const remark = isOnSoftwareGpu && createElement("span.quiet", {}, ` (${caveat})`);
  return [createElement("b", {}, heading), `: ${costText}`, remark];
}

export function renderCosts({ costs, software_gpu: caveat }) {
  const list = createElement("ul.plain");
  const renderItem = (cost) => createElement("li", {}, renderCostLine(cost, caveat));
  const { button, show } = createPager(list, COST_PAGE_SIZE, renderItem);
  const searchInput = createSearchBox("Filter the costs", update);
  function update() {
    const matches = createMatcher(searchInput);
    show(costs.filter(([heading]) => matches(heading)));
  }
  update();
  const summary = createElement("summary", {}, `Size and times (${formatCount(costs.length)})`);
  const details = createElement(
    "details",
    {},
    summary,
    costs.length > 1 && searchInput,
    list,
    button,
  );
  return createSection("costs", "Cost of each result", createElement("div.card", {}, details));
}
