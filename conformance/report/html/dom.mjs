// DOM helpers. A string child always becomes a text node, so it is never parsed as markup.

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

// `selector` is a tag and its classes, as in "p.note". Falsy children are skipped.
export function createElement(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const allAttributes = { class: classes.join(" ") || null, ...attributes };
  return populateElement(document.createElement(tag), allAttributes, children);
}

export function createSvgElement(tag, attributes = {}, ...children) {
  return populateElement(
    document.createElementNS("http://www.w3.org/2000/svg", tag),
    attributes,
    children,
  );
}

export function createSection(id, title, ...children) {
  return createElement("section", { id }, createElement("h2", {}, title), children);
}

export function createList(entries) {
  return createElement(
    "ul.plain",
    {},
    entries.map((entry) => createElement("li", {}, entry)),
  );
}

export function createTable(className, headers, body) {
  const headerCells = headers.map((title) => createElement("th", { scope: "col" }, title));
  const element = createElement(
    `table.${className}`,
    {},
    createElement("thead", {}, createElement("tr", {}, headerCells)),
    body,
  );
  return createElement("div.scrolls", {}, element);
}

export function formatCount(count) {
  return count.toLocaleString("en");
}

// Render `pageSize` items at a time into `container`, because laying out thousands takes seconds.
export function createPager(container, pageSize, renderItem, initialCount = pageSize) {
  let pendingItems = [];
  const button = createElement("button.more", { type: "button", click: () => showMore(pageSize) });
  function showMore(count) {
    container.append(...pendingItems.splice(0, count).map(renderItem));
    button.hidden = !pendingItems.length;
    button.textContent = `Show more (${formatCount(pendingItems.length)} left)`;
  }
  function show(items) {
    pendingItems = [...items];
    container.replaceChildren();
    showMore(initialCount);
  }
  // Render the pending items up to and including `item`, if it is still pending.
  const renderThrough = (item) => showMore(pendingItems.indexOf(item) + 1);
  return { button, show, renderThrough };
}

export function createSearchBox(placeholder, onInput) {
  return createElement("input", {
    type: "search",
    placeholder,
    "aria-label": placeholder,
    input: onInput,
  });
}

// Return a predicate that tests whether a name contains every term in `searchInput`.
export function createMatcher(searchInput) {
  const terms = searchInput.value.toLowerCase().split(/\s+/);
  return (name) => terms.every((term) => name.toLowerCase().includes(term));
}

// Call `updateLayout` on every resize. main.mjs dispatches one after it attaches the page.
export function onResize(updateLayout) {
  addEventListener("resize", updateLayout);
}
