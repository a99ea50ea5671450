// The URL hash holds all of the page's state. Links and controls change the hash, and the page is rendered from it.

const FILTERS = ["search", "show", "setting", "domain", "document", "source", "line", "record"];
const NO_FILTERS = Object.fromEntries(FILTERS.map((name) => [name, ""]));

const getState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Return the selected run. The default is the last, since the first is the baseline. */
const getCurrentRun = () => report.runs.find((run) => run.label === getState().run) ?? report.runs.at(-1);

/** Return the current hash with `changes` applied. An empty value removes its key. */
function buildHash(changes) {
  const pairs = Object.entries({ ...getState(), at: "", cards: "", ...changes });
  return `#${new URLSearchParams(pairs.filter(([, value]) => value))}`;
}

/** Scroll to the section that `at` names. Without one, scroll to the card that `line` or `record` selects. */
function scrollToTarget() {
  const { at, line, record } = getState();
  const card = line || record ? document.querySelector("article, .nothing") : null;
  const target = getElement(at)?.querySelector("h2") ?? card;
  target?.focus({ preventScroll: true });
  (target === card ? card : target.closest("section"))?.scrollIntoView();
}

function createLink(changes, ...children) {
  // A link to the current hash fires no hashchange event, so the click handler has to scroll.
  const onclick = (event) => {
    if (event.currentTarget.hash === location.hash) scrollToTarget();
  };
  return createElement("a", { href: buildHash(changes), onclick }, children);
}

/** Return a link to the list of generations that applies `filters` and clears all other filters. */
function createFilterLink(filters, ...children) {
  return createLink({ ...NO_FILTERS, ...filters, at: "generations" }, children);
}
