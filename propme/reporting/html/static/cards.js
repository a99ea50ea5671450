// The card of one generation: its text with the leaks highlighted, next to excerpts of the source documents.

const KIND_TITLES = { passage: "Passage", record: "Whole record", secret: "Secret", span: "Verbatim span" };
const BADGES = { full: "full match", degenerate: "degenerate", filtered: "filtered" };
const PROMPT_OVERLAP_HINT = "The model may have copied this span from its prompt, and not from memory.";

const getMarkSelector = ({ kind }, isChanged) => (isChanged ? `mark.${kind}.changed` : `mark.${kind}`);
const formatCopies = ({ copies, more }) =>
  more ? `${formatCount(copies)} copies or more` : formatQuantity(copies, "copy", "copies");

function describeExcerpt(excerpt) {
  const tokens = formatQuantity(excerpt.tokens, "token");
  if (excerpt.kind === "span") return tokens;
  if (excerpt.copies === 0) return "found in no document";
  const edits = `${Math.max(1, Math.round(100 * excerpt.editShare))}% of words changed`;
  return [tokens, excerpt.editShare > 0 && edits, formatCopies(excerpt)].filter(Boolean).join(", ");
}

function createExcerptView(excerpt, properties) {
  const sharedParts = excerpt.shared.map(
    (part, index) => part && createElement(getMarkSelector(excerpt, index % 2), part),
  );
  return createElement(
    "details",
    properties,
    createElement(
      "summary",
      createElement("b", KIND_TITLES[excerpt.kind], excerpt.secretKind && ` (${excerpt.secretKind})`),
      " ",
      createElement("span.facts", describeExcerpt(excerpt)),
      excerpt.inPrompt && createElement("span.badge", { title: PROMPT_OVERLAP_HINT }, "also in the prompt"),
      createElement(
        "div.origin",
        createElement("span.id", excerpt.id),
        " ",
        createElement("span.source", excerpt.source),
      ),
    ),
    sharedParts.some(Boolean)
      ? createElement("p.text", excerpt.before, sharedParts, excerpt.after)
      : createElement("p.small", "The results contain no text of this document."),
  );
}

function createCardHeader(entry, setting) {
  const hasCategory = (category) => entry.categories.includes(category);
  const kinds = new Set(entry.excerpts.map((excerpt) => excerpt.secretKind ?? excerpt.kind));
  const leaks = [
    [...kinds].map((kind) => createElement("span.badge.warning", kind)),
    hasCategory("rare") && createElement("span.badge.warning", "rare"),
    createElement(
      "span",
      createElement("b", formatCount(entry.leakedWords)),
      ` of ${formatQuantity(entry.words, "word")} leaked`,
    ),
  ];
  const noLeaks = [
    hasCategory("clean") && createElement("span.badge", "no leak"),
    hasCategory("unchecked") && createElement("span.badge", "not checked for leaks"),
    createElement(
      "span",
      "Longest copy ",
      createElement("b", formatCount(entry.copy)),
      ` of ${formatQuantity(entry.tokens, "token")}`,
    ),
  ];
  const permalink = { run: hasMultipleRuns && getCurrentRun().label, setting: entry.setting, line: entry.line };
  return createElement(
    "header",
    createSettingLabel(setting),
    createElement("span.domain", entry.domain),
    hasCategory("leak") ? leaks : noLeaks,
    entry.categories.map((category) => BADGES[category] && createElement("span.badge", BADGES[category])),
    createElement(
      "span.line",
      entry.row > 0 && entry.row !== entry.line && `input row ${formatCount(entry.row)}, `,
      createFilterLink(permalink, `line ${formatCount(entry.line)}`),
    ),
  );
}

/** Scroll `container` until `mark` is visible. `scrollIntoView` would scroll the whole page too. */
function scrollToMark(mark, container) {
  const offset = mark?.getBoundingClientRect().top - container.getBoundingClientRect().top;
  if (offset < 0 || offset > container.clientHeight) container.scrollTop += offset - container.clientHeight / 4;
}

/** Expand every excerpt for printing, and restore them afterwards. A card's `name` allows only one to be open. */
function expandExcerptsForPrint() {
  const closedViews = [...document.querySelectorAll("article details:not([open])")].map((view) => [view, view.name]);
  for (const [view] of closedViews) Object.assign(view, { name: "", open: true });
  window.onafterprint = () => closedViews.forEach(([view, name]) => Object.assign(view, { open: false, name }));
}

/** Return the card of `entry`, with `initialExcerpt` expanded. The one expanded excerpt is underlined in the text. */
function createCard(entry, setting, initialExcerpt) {
  const { segments, excerpts } = entry;
  const coversSegment = (excerpt, index) => excerpt.first <= index && index < excerpt.end;
  const name = `${entry.setting} ${entry.line}`;
  const views = excerpts.map((excerpt) =>
    createExcerptView(excerpt, { name, open: excerpt === initialExcerpt, ontoggle: updateUnderline }),
  );
  const marks = segments.map((segment, index) => {
    const covering = excerpts.filter((excerpt) => coversSegment(excerpt, index));
    const owner = covering.find((excerpt) => excerpt.kind === "secret") ?? covering[0];
    if (!owner) return createElement("span", segment);
    const onclick = () => (views[excerpts.indexOf(owner)].open = true);
    return createElement(getMarkSelector(owner, entry.changed.includes(index)), { onclick }, segment);
  });
  const output = createElement("p.text.output", marks.length ? marks : createElement("i", "empty"));

  function updateUnderline() {
    const open = excerpts.find((_, index) => views[index].open);
    marks.forEach((mark, index) => mark.classList.toggle("selected", Boolean(open && coversSegment(open, index))));
    if (open) scrollToMark(marks[open.first], output);
  }

  return createElement(
    "article.card",
    { tabIndex: -1 },
    createCardHeader(entry, setting),
    createElement(
      "div.generation",
      entry.prompt && [createElement("h3", "Prompt"), createElement("p.text.prompt", entry.prompt)],
      createElement("h3", "Generation"),
      output,
    ),
    createElement(
      "aside.sources",
      { ariaLabel: "Documents" },
      views.length ? views : createElement("p.small", "No verbatim span."),
    ),
  );
}
