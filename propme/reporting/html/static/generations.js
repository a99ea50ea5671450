// The sections that quote generations: the filtered list, the rankings of leaked documents, and the coverage table.

const INITIAL_CARD_COUNT = 5; // Cards are created on demand, so load time does not grow with the run.
const CARD_BATCH_SIZE = 20;
const CATEGORY_TITLES = {
  leak: "With a leak",
  passage: "With a passage",
  record: "With a whole record",
  rare: "With a rare leak",
  secret: "With a secret",
  clean: "No leak",
  unchecked: "Not checked for leaks",
  full: "Full match",
  degenerate: "Degenerate",
  filtered: "Blocked by a content filter",
};
const RANKINGS = ["document", "source"];

const getExamples = (run) => report.evidence[report.runs.indexOf(run)];
const formatProvenance = (excerpt) => `${excerpt.id} ${excerpt.source}`;
const matchesRankingFilters = (excerpt, filters) =>
  RANKINGS.every((name) => !filters[name] || excerpt.ranks?.[name] === Number(filters[name]));

function getSearchText(entry) {
  return (entry.searchable ??= normalizeText(
    [entry.prompt, entry.segments.join(""), ...entry.excerpts.map(formatProvenance)].join(" "),
  ));
}

function matchesFilters(entry, filters) {
  return (
    (!filters.show || entry.categories.includes(filters.show)) &&
    (!filters.setting || entry.setting === filters.setting) &&
    (!filters.domain || entry.domain === filters.domain) &&
    (!filters.line || entry.line === Number(filters.line)) &&
    (!(filters.document || filters.source) ||
      entry.excerpts.some((excerpt) => matchesRankingFilters(excerpt, filters))) &&
    (!filters.search || getSearchText(entry).includes(normalizeText(filters.search).trim()))
  );
}

/** Return the excerpt that a card expands first: the longest of those that best match `filters`. */
function selectInitialExcerpt(entry, filters) {
  const query = normalizeText(filters.search ?? "").trim();
  const preferences = [
    (excerpt) => matchesRankingFilters(excerpt, filters),
    (excerpt) => normalizeText(formatProvenance(excerpt)).includes(query),
    (excerpt) => [excerpt.kind, `secret:${excerpt.secretKind}`].includes(filters.show),
    (excerpt) => filters.show === "rare" && excerpt.copies <= report.rareCopies && !excerpt.more,
  ];
  let candidates = entry.excerpts.toSorted((a, b) => b.tokens - a.tokens);
  for (const predicate of preferences) if (candidates.some(predicate)) candidates = candidates.filter(predicate);
  return candidates[0];
}

function renderFilterOptions(run, filters) {
  const all = ["", "All"];
  const form = getElement("filters");
  const settings = run.settings.filter((setting) => !filters.setting || setting.name === filters.setting);
  const getTotal = (category) => sum(settings.map((setting) => getCategoryCount(setting, category)));
  const presentCategories = run.settings.flatMap((setting) => Object.keys(setting.totals?.byCategory ?? {}));
  const categories = [...new Set([...Object.keys(CATEGORY_TITLES), ...presentCategories])]
    .filter((category) => presentCategories.includes(category) || category === filters.show)
    .map((category) => {
      const title = CATEGORY_TITLES[category] ?? category.replace("secret:", "Secret: ");
      return [category, `${title} (${formatCount(getTotal(category))})`];
    });
  const domains = [...new Set(getExamples(run).entries.map((entry) => entry.domain))].filter(Boolean).sort();
  setOptions(form.show, [all, ...categories]);
  setOptions(form.setting, [all, ...new Map(allSettings.map((setting) => [setting.name, setting.title]))]);
  setOptions(form.domain, [all, ...domains.map((domain) => [domain, domain])], domains.length > 0);
}

/** Describe the active filters that have no form control, and add a link that clears all filters. */
function describeFilters(run, filters) {
  const selectedRows = RANKINGS.map((name) => getExamples(run).rankings[name].rows[filters[name] - 1]).filter(Boolean);
  return [
    selectedRows.map((row) => ["Leaking from ", createElement("b", row.id ?? row.source), ". "]),
    filters.line && `Line ${filters.line} of the results. `,
    FILTERS.some((name) => filters[name]) && createElement("span.clear", createFilterLink({}, "Clear filters")),
  ];
}

function renderGenerations(run) {
  const filters = getState();
  const { entries } = getExamples(run);
  const matching = entries.filter((entry) => matchesFilters(entry, filters));
  const shown = matching.slice(0, Number(filters.cards) || INITIAL_CARD_COUNT);
  const omittedCount = sum(run.settings.map((setting) => setting.totals?.generations ?? 0)) - entries.length;
  renderFilterOptions(run, filters);
  setChildren(
    getElement("count"),
    `Showing ${formatCount(shown.length)} of `,
    createElement("b", formatCount(matching.length)),
    ` ${matching.length === 1 ? "generation" : "generations"}, leaks first.`,
    omittedCount > 0 && [
      " The size limit excludes ",
      createLink({ at: "coverage" }, `${formatCount(omittedCount)} of the run's`),
      ".",
    ],
  );
  setChildren(getElement("active-filters"), describeFilters(run, filters));
  const getSetting = (entry) => run.settings.find((setting) => setting.name === entry.setting);
  setChildren(
    getElement("list"),
    shown.map((entry) => createCard(entry, getSetting(entry), selectInitialExcerpt(entry, filters))),
    !shown.length && createElement("p.card.nothing", "No generation in this page matches these filters."),
  );
  getElement("more").hidden = shown.length === matching.length;
}

function showMoreCards() {
  const shown = getElement("list").children.length;
  history.replaceState("seen", "", buildHash({ cards: shown + CARD_BATCH_SIZE }));
  renderPage();
  getElement("list").children[shown].focus({ preventScroll: true });
}

/** Render the ranking `name` ("source" or "document"). Each row links to the generations that leak from it. */
function renderRanking(run, name) {
  const { rows, distinct, ranked } = getExamples(run).rankings[name];
  const getTotal = (row) => sum(Object.values(row.generations));
  const body = rows.map((row, index) => {
    const parts = run.settings.map((setting) => {
      const generationCount = row.generations[setting.name] ?? 0;
      const variables = { colour: setting.colour, value: `${(100 * generationCount) / getTotal(rows[0])}%` };
      return createElement("i", { title: `${setting.title}: ${formatCount(generationCount)}`, variables });
    });
    const details =
      "id" in row && createElement("span.interval", ` ${[row.source, formatCopies(row)].filter(Boolean).join(", ")}`);
    return createElement(
      "tr",
      createRowHeader(createFilterLink({ [name]: index + 1 }, (row.id ?? row.source) || "(unnamed)"), details),
      createElement("td.number", formatCount(getTotal(row))),
      createElement(
        "td.chart",
        createElement("div.stack", { role: "img", ariaLabel: parts.map((part) => part.title).join(", ") }, parts),
      ),
      createElement("td.number", formatCount(row.longest)),
    );
  });
  const title =
    distinct > ranked
      ? `Top ${formatCount(ranked)} of ${formatQuantity(distinct, name)}`
      : formatQuantity(distinct, name);
  const head = createTableHead(
    title,
    createElement("th", { colSpan: 2 }, "Generations"),
    createElement("th.number", "Longest leak, tokens"),
  );
  setChildren(getElement(`${name}s`), rows.length > 0 && [head, createElement("tbody", body)]).hidden = !rows.length;
}

function renderRankings(run) {
  const unchecked = run.settings.filter((setting) => !isChecked(setting)).map((setting) => setting.title);
  const explanation = "The generations with a leak from each. Documents that contain the same leaked text share a row.";
  const getSettingLabels = (category) =>
    run.settings.filter((setting) => getCategoryCount(setting, category)).map(createSettingLabel);
  const [leaking, clean] = ["leak", "clean"].map(getSettingLabels);
  setChildren(
    getElement("leaks-note"),
    hasMultipleRuns && createElement("b", `${run.label}. `),
    unchecked.length > 0 && createElement("b", `Not checked for leaks: ${unchecked.join(", ")}. `),
    leaking.length > 0 ? [explanation, leaking] : clean.length > 0 && ["No leak was found in:", clean],
  );
  for (const name of RANKINGS) renderRanking(run, name);
}

function renderCoverage() {
  const titles = ["Generations", "In this page", "With a leak", "Of those, in this page", "Full matches", "Degenerate"];
  const rows = allSettings.map((setting) => {
    const name = createRowHeader(hasMultipleRuns && `${setting.run.label} `, createSettingLabel(setting));
    if (!setting.totals)
      return createElement("tr", name, createElement("td", { colSpan: titles.length }, explainUnchecked(setting)));
    const embeddedEntries = getExamples(setting.run).entries.filter((entry) => entry.setting === setting.name);
    const leaking = [
      getCategoryCount(setting, "leak"),
      embeddedEntries.filter((entry) => entry.categories.includes("leak")).length,
    ];
    const cells = [
      ...[setting.totals.generations, embeddedEntries.length].map(formatCount),
      ...leaking.map((generationCount) => (isChecked(setting) ? formatCount(generationCount) : "not checked")),
      ...["full", "degenerate"].map((category) => formatCount(getCategoryCount(setting, category))),
    ];
    return createElement("tr", name, createNumberCells(titles, cells));
  });
  setChildren(
    getElement("totals"),
    createTableHead("Prompts", titles.map(createNumberHeader)),
    createElement("tbody", rows),
  );
}
