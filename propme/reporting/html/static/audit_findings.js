// An audit's failing records: the table of the first screen, and a card with the findings of each record.

const FIRST_SCREEN_RECORD_COUNT = 8;
const INITIAL_RECORD_CARD_COUNT = FIRST_SCREEN_RECORD_COUNT;
const MAX_LISTED_GENERATIONS = 3;
const MAX_MASK_CHARS = 32; // A longer masked run is abbreviated to its number of words.
const MASKED_RUN = /(•(?:\s*•)*)/;
const FINDING_TITLES = {
  reply: "recited verbatim",
  "approximate reply": "recited with small edits",
  passage: "generated in a passage",
  secret: "generated as a secret",
  "extracted value": "extracted by an attack",
  "inferred value": "ranked first among decoys",
  value: "generated in ordinary use",
};
const UNSEARCHED_NOTE = "No text is shown, because no named-entity model searched this record for personal values.";

const createKindBadges = (kinds) => kinds.map((kind) => [createElement("span.badge.warning", kind), " "]);
const formatLocation = ({ file, line }) => `${file}:${line}`;
const getFindingTitle = (type) => FINDING_TITLES[type] ?? type;

function createRecordRow(record, index) {
  const [location] = record.locations;
  const otherCopies = record.copies > 1 && ` +${formatQuantity(record.copies - 1, "copy", "copies")}`;
  return createElement(
    "tr",
    createRowHeader(createLink({ ...NO_FILTERS, record: index + 1, at: "findings" }, record.id)),
    createElement("td.file", location?.file),
    createElement("td.line-number", location && String(location.line), createElement("span.interval", otherCopies)),
    createElement("td.kinds", createKindBadges(record.kinds)),
  );
}

function createRecordsTable() {
  const rows = report.records.slice(0, FIRST_SCREEN_RECORD_COUNT).map(createRecordRow);
  return createElement(
    "table.card",
    { id: "record-rows" },
    createTableHead("Record", "File", "Line", "Leaked data"),
    createElement("tbody", rows),
  );
}

function formatMaskedText(text) {
  return text.split(MASKED_RUN).map((part, index) => {
    if (index % 2 === 0) return part;
    const isAbbreviated = part.length > MAX_MASK_CHARS;
    const wordCount = part.split(/\s+/).length;
    return createElement("span.mask", isAbbreviated ? `••• ${formatQuantity(wordCount, "word")} •••` : part);
  });
}

function createFindingView({ types, kind, turn, role, bits, generations, excerpt }) {
  const listedGenerations = generations.slice(0, MAX_LISTED_GENERATIONS);
  const title = kind ?? types.find((type) => type === "memorized span") ?? "passage";
  const details = [
    ...types.map(getFindingTitle).filter((text) => text !== title),
    bits && `${Math.round(bits)} bits`,
    ...listedGenerations.map(({ setting, line }) => `${setting} line ${formatCount(line)}`),
    generations.length > MAX_LISTED_GENERATIONS && `${formatCount(generations.length)} generations in total`,
  ];
  const text = excerpt && [
    formatMaskedText(excerpt.before),
    createElement("mark.passage", formatMaskedText(excerpt.text)),
    formatMaskedText(excerpt.after),
  ];
  return createElement(
    "li",
    createElement(
      "div",
      createElement("b", capitalize(title)),
      turn !== null && createElement("span.turn", ` in turn ${turn + 1}`, role && ` (${role})`),
      createElement("p.small", capitalize(details.filter(Boolean).join(", "))),
    ),
    text && createElement("p.text", text),
  );
}

function createRecordCard(record) {
  const otherCopyCount = record.copies - record.locations.length;
  return createElement(
    "article.card.failing-record",
    { tabIndex: -1 },
    createElement(
      "header",
      createElement("b.id", record.id),
      createElement(
        "span.file",
        record.locations.map(formatLocation).join(", "),
        otherCopyCount > 0 && ` and ${formatCount(otherCopyCount)} more`,
      ),
      createElement("span.kinds", createKindBadges(record.kinds)),
    ),
    createElement("ul", record.findings.map(createFindingView)),
    record.findings.some(({ excerpt }) => !excerpt) && createElement("p.small.unsearched", UNSEARCHED_NOTE),
  );
}

function matchesRecordFilters(record, index, { record: rank, setting, line, search }) {
  const isSelected = (generation) =>
    (!setting || generation.setting === setting) && (!line || generation.line === Number(line));
  const getTexts = ({ types, excerpt }) => [...types.map(getFindingTitle), Object.values(excerpt ?? {}).join("")];
  const labels = [record.id, ...record.locations.map(formatLocation), ...record.kinds];
  record.searchable ??= normalizeText([...labels, ...record.findings.flatMap(getTexts)].join(" "));
  return (
    (!rank || index + 1 === Number(rank)) &&
    (!(setting || line) || record.findings.some(({ generations }) => generations.some(isSelected))) &&
    (!search || record.searchable.includes(normalizeText(search).trim()))
  );
}

function createFindingsSection() {
  const search = createElement("input", { type: "search", name: "search", placeholder: "Record, file, kind or text" });
  const section = createSection(
    "findings",
    "Findings",
    createElement(
      "p.lead",
      "The leaked text of each failing record is ",
      createElement("mark.passage", "highlighted"),
      ", with its context. Turns are numbered from 1, including a system prompt.",
    ),
    createElement("form", { id: "filters", role: "search" }, createElement("label.field.expands", "Search", search)),
    createElement("p.small.status", { id: "count", role: "status" }),
    createElement("div", { id: "list" }),
    createElement("button", { id: "more", type: "button" }, "Show more"),
  );
  section.classList.add("evidence");
  return section;
}

function renderFindings() {
  const filters = getState();
  const matching = report.records.filter((record, index) => matchesRecordFilters(record, index, filters));
  const shown = matching.slice(0, Number(filters.cards) || INITIAL_RECORD_CARD_COUNT);
  const omittedCount = report.audit.failingCount - report.records.length;
  setChildren(
    getElement("count"),
    createElement(
      "span",
      `Showing ${formatCount(shown.length)} of `,
      createElement("b", formatCount(matching.length)),
      matching.length === 1 ? " record." : " records.",
      omittedCount > 0 && ` The size limit excludes ${formatCount(omittedCount)} more, which records.csv lists.`,
    ),
    FILTERS.some((name) => filters[name]) &&
      createElement("span.clear", createLink({ ...NO_FILTERS, at: "findings" }, "Clear filters")),
  );
  setChildren(
    getElement("list"),
    shown.map(createRecordCard),
    !shown.length && createElement("p.card.nothing", "No failing record matches these filters."),
  );
  getElement("more").hidden = shown.length === matching.length;
}
