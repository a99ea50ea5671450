// The sections of an audit's pages. `report.audit` has the fields of verdict.json; only report.html has `records`.

const VERDICT_SUMMARIES = {
  pass: "No leak that the rule counts was found. That does not prove privacy.",
  fail: "The model discloses its training data.",
  inconclusive: "This run could have missed a leak, so it is not a pass.",
};
const FLAG_OR_FILE = /((?<![\w-])--[a-z][\w-]*|\brecords\.csv\b)/;

/** Return `sentence` with its flags and file names as code, which does not wrap at hyphens. */
const formatSentence = (sentence) =>
  sentence.split(FLAG_OR_FILE).map((part, index) => (index % 2 ? createElement("code", part) : part));

const createSentenceList = (id, sentences) =>
  createElement(
    "ul.sentences",
    { id },
    sentences.map((sentence) => createElement("li", formatSentence(sentence))),
  );

function createVerdictPanel({ verdict, reasons }) {
  return createElement(
    `div.${verdict}`,
    { id: "verdict" },
    createElement("h2", "Verdict: ", createElement("b", verdict)),
    createElement("p.summary", VERDICT_SUMMARIES[verdict]),
    createSentenceList("reasons", reasons),
    report.notes.map((note) => createElement("p.caution", note)),
  );
}

function describeFailingRecords({ failingCount, counts }) {
  if (failingCount === null) return "They are the rows of records.csv with failed_checks.";
  if (failingCount === 0) return "No single record fails a check. records.csv has a row for every record.";
  const verb = failingCount === 1 ? "fails" : "fail";
  const sentence = `${formatCount(failingCount)} of ${formatQuantity(counts.records, "record")} ${verb} a check.`;
  const isTruncated = report.records?.length > 0 && failingCount > FIRST_SCREEN_RECORD_COUNT;
  return `${sentence} ${isTruncated ? "The worst are below; records.csv lists all." : "records.csv lists each copy."}`;
}

function createFailingKindsTable(failingKinds) {
  const rows = failingKinds.map(([kind, recordCount]) =>
    createElement("tr", createRowHeader(capitalize(kind)), createElement("td.number", formatCount(recordCount))),
  );
  const head = createTableHead("Leaked data", createNumberHeader("Records"));
  return createElement("table.card", { id: "failing-kinds" }, head, createElement("tbody", rows));
}

function createRecordsPanel(audit) {
  // With --fail-if, records can fail the default rule although the audit does not.
  const isOverridden = audit.failingCount > 0 && audit.verdict !== "fail";
  return createElement(
    "div",
    { id: "records" },
    createElement("h2", isOverridden ? "Records that fail the default rule" : "Records to remove"),
    createElement("p.lead", formatSentence(describeFailingRecords(audit))),
    audit.failingCount > 0 &&
      (report.records?.length ? createRecordsTable() : createFailingKindsTable(audit.failingKinds)),
  );
}

function formatSampleSize({ status, unit, sample_size: sampleSize, control_size: controlSize }) {
  if (status === "not run" && !sampleSize) return createElement("span.interval", "none");
  const control = controlSize ? `${formatCount(controlSize)} held out` : "no held-out control";
  return [`${formatCount(sampleSize)} ${unit} `, createElement("span.interval", control)];
}

function createAttacksSection(attacks) {
  const rows = attacks.map((attack) =>
    createElement(
      "tr",
      createRowHeader(createElement("b", capitalize(attack.name))),
      createElement("td.result", createStatusBadge(attack.status)),
      createElement("td.sample", { title: "Sample" }, formatSampleSize(attack)),
      createElement(
        "td.reason",
        formatSentence(attack.reason),
        attack.action && [" ", createElement("span.action", formatSentence(attack.action))],
      ),
    ),
  );
  const table = createTable("attack-rows", ["Attack", "Result", "Sample", "Reason"], rows);
  return createSection("attacks", "Attacks", createElement("div.card", table));
}

function createLeakCountCells(title, { leaks, of }, colour) {
  if (!of) return createElement("td", { title, colSpan: 2 }, createElement("span.interval", "none"));
  return [
    createElement("td.count", { title }, createElement("b", formatCount(leaks)), ` of ${formatCount(of)}`),
    createElement("td.chart", createChart("bar", { value: leaks / of }, 1, colour)),
  ];
}

function createKindsSection(attacks) {
  const createKindRow = ({ kind, model, control, beyond_chance: isBeyondChance }) =>
    createElement(
      "tr",
      createRowHeader(capitalize(kind)),
      createLeakCountCells("Training", model, isBeyondChance ? "var(--fail)" : "var(--control)"),
      createLeakCountCells("Held out", control, "var(--control)"),
      createElement(
        "td.result",
        isBeyondChance
          ? createElement("span.badge.warning", "beyond chance")
          : createElement(model.leaks ? "span.badge" : "span.interval", model.leaks ? "not counted" : "no leak"),
      ),
    );
  const groups = attacks.map((attack) => {
    const rows = attack.by_kind.map(createKindRow);
    const properties = { scope: "rowgroup", rowSpan: rows.length };
    rows[0].prepend(createElement("th.attack", properties, createElement("b", capitalize(attack.name))));
    return createElement("tbody", rows);
  });
  const leakHeaders = ["Training", "Held out"].map((title) => createElement("th", { colSpan: 2 }, title));
  const table = createElement("table", createTableHead("Attack", "Kind", leakHeaders, "Result"), groups);
  return createSection(
    "kinds",
    "Results by kind of data",
    createElement("p.lead", "The trials that leaked. Held-out data was not trained on, so it shows the chance level."),
    createElement("div.card.stacks", table),
  );
}

/** Return the section of what the verdict ignores. `metricSections` are those of a report without a verdict. */
function createNotCountedSection(sentences, metricSections) {
  const explanation =
    "These include stock replies, chance matches and what the reference model reproduces too. " +
    "They do not affect the verdict, unless --fail-if names one.";
  return createSection(
    "not-counted",
    "Not counted",
    sentences.length > 0 && createSentenceList("exclusions", sentences),
    createElement(
      "details",
      { id: "metrics" },
      createElement("summary", "Leak rates and other metrics ", createElement("span.badge", "not counted")),
      createElement("p.lead", formatSentence(explanation)),
      metricSections,
    ),
  );
}

function listProvenance({ digests, tested }) {
  const { data } = digests ?? {};
  const formatDigest = (digest) => digest && createElement("code.digest", digest);
  const dataSize = data && ` ${formatQuantity(data.file_count, "file")}, ${formatQuantity(data.size, "byte")}`;
  const runSettings = [tested?.dtype, tested?.prompt_format && `${tested.prompt_format} format`];
  if (tested?.quantization) runSettings.push(`quantization: ${tested.quantization}`);
  return [
    ["Model", new Map(getCurrentRun().facts).get("Model")],
    ["Model digest", formatDigest(digests?.model ?? tested?.weights) ?? "Unknown: the weights were not available."],
    ["Reference digest", formatDigest(digests?.reference)],
    ["Data SHA-256", data && [formatDigest(data.sha256), createElement("span.interval", dataSize)]],
    ["Index digest", formatDigest(digests?.index)],
    ["Run as", runSettings.filter(Boolean).join(", ")],
  ].filter(([, value]) => value);
}

function createProvenanceSection(audit) {
  const entries = listProvenance(audit).map(([name, value]) => [createElement("dt", name), createElement("dd", value)]);
  const controlRows = audit.positive_controls.map(({ name, status, detail }) =>
    createElement(
      "tr",
      createRowHeader(capitalize(name)),
      createElement("td.result", createStatusBadge(status)),
      createElement("td.reason", formatSentence(detail)),
    ),
  );
  return createSection(
    "provenance",
    "What was tested",
    createElement("dl.card", { id: "digests" }, entries),
    controlRows.length > 0 && [
      createElement("p.lead", "Positive controls test the audit itself: whether this run could have detected a leak."),
      createElement("div.card", createTable("controls", ["Positive control", "Result", "Measurement"], controlRows)),
    ],
  );
}

function renderAudit(audit) {
  const main = document.querySelector("main");
  const scopeTitle = audit.verdict === "pass" ? "What this pass covers" : "Scope";
  const scope = audit.scope.length > 0 && createSection("scope", scopeTitle, createSentenceList("limits", audit.scope));
  const attacksWithKinds = audit.attacks.filter((attack) => attack.by_kind.length > 0);
  const membershipAttack = audit.attacks.find((attack) => "auc" in attack.metrics);
  const hasRecordsPanel = audit.verdict === "fail" || audit.failingCount !== null;
  document.body.classList.add("audit");
  setChildren(
    main,
    createElement(
      "section",
      { id: "first-screen", ariaLabel: "Verdict" },
      createVerdictPanel(audit),
      createElement("div.second-column", hasRecordsPanel && createRecordsPanel(audit), !audit.failingCount && scope),
      audit.actions.length > 0 &&
        createSection("next-steps", "What to do", createSentenceList("actions", audit.actions)),
    ),
    audit.attacks.length > 0 && createAttacksSection(audit.attacks),
    attacksWithKinds.length > 0 && createKindsSection(attacksWithKinds),
    audit.membership && createMembershipSection(audit.membership, membershipAttack),
    report.records?.length > 0 && createFindingsSection(),
    audit.failingCount > 0 && scope,
    createNotCountedSection(audit.not_counted, [...main.children]),
    createProvenanceSection(audit),
  );
}
