// The aggregate sections of both report pages: leak counts, metrics with their intervals, and the run comparison.

const getCategoryCount = (setting, category) => setting.totals?.byCategory[category] ?? 0;
const isChecked = (setting) => setting.totals && !getCategoryCount(setting, "unchecked");
const explainUnchecked = (setting) =>
  setting.totals ? "Not checked for leaks: trace it again." : "Not checked: its results file was not found.";

function formatEstimate(estimate) {
  if (estimate.instead) return createElement("abbr.interval", { title: estimate.nullReason ?? "" }, estimate.instead);
  const marks = [
    estimate.bothZero && createElement("abbr", { title: "Neither setting leaked: 0 / 0" }, "†"),
    estimate.mayBeChance && createElement("abbr", { title: "It compares a value that is not above its chance level" }, "‡"),
  ];
  return [createElement("b", estimate.text, marks), " ", createElement("span.interval", estimate.range)];
}

/** Format one metric's excess over `control`, with its significance. */
function formatExcess(control, metricIndex) {
  const significance = control.standings[metricIndex];
  const badge = createElement(significance === "above" ? "span.badge.warning" : "span.badge", significance);
  return [
    formatEstimate(control.excesses[metricIndex]),
    " ",
    badge,
    control.paired && [" ", createElement("span.interval", "paired")],
  ];
}

/** Return a bar or a dot with an error bar, on an axis from 0 to `axisMax`. Adjacent cells give it as text. */
function createChart(shape, estimate, axisMax, colour) {
  if (estimate.instead) return null;
  const toPercent = (value) => `${(100 * Math.max(0, value)) / (axisMax || 1)}%`;
  const [low, high] = (estimate.interval ?? [0, 0]).map(toPercent);
  const variables = { colour, value: toPercent(estimate.value), low, high };
  return createElement(
    `div.plot.${shape}`,
    { ariaHidden: "true", variables },
    createElement("i.value"),
    estimate.interval && createElement("i.whisker"),
  );
}

const getAxisMax = (estimates) => Math.max(...estimates.map((estimate) => estimate.interval?.[1] ?? estimate.value));

function createMetricLabel({ title, short }) {
  return [createElement("b", title), " ", short !== title && createElement("span.interval", short)];
}

/** Return the cells with one metric's value and propensity in `setting`, each as text and as a chart. */
function createMetricCells(setting, metricIndex, axisMax) {
  const [value, propensity] = [setting.values[metricIndex], setting.propensities?.[metricIndex]];
  const capability = createElement(
    "td.figure.propensity",
    setting.attack && createElement("span.interval", "capability"),
  );
  return [
    createElement("td.figure", { title: "Value" }, formatEstimate(value)),
    createElement("td.chart", createChart("bar", value, axisMax, setting.colour)),
    propensity
      ? createElement("td.figure.propensity", { title: "Propensity" }, formatEstimate(propensity))
      : capability,
    createElement(
      "td.chart.propensity",
      propensity && !propensity.bothZero && createChart("dot", propensity, 1, setting.colour),
    ),
  ];
}

/** Return a row for each control of `setting`, with the chance level and the excess over it. */
function createControlRows(setting, metricIndex, axisMax, isIndented = false) {
  return setting.controls.map((control) =>
    createElement(
      "tr.control",
      isIndented && createElement("td"),
      createRowHeader(createElement("span", { title: control.explanation }, control.title)),
      createElement("td.figure", { title: "Value" }, formatEstimate(control.levels[metricIndex])),
      createElement("td.chart", createChart("bar", control.levels[metricIndex], axisMax, "var(--control)")),
      createElement(
        "td.figure.excess",
        { colSpan: isIndented ? 3 : 2 },
        createElement("span.interval", "excess "),
        formatExcess(control, metricIndex),
      ),
    ),
  );
}

const collectEstimates = (settings, metricIndex) =>
  settings.flatMap((setting) => [
    setting.values[metricIndex],
    ...setting.controls.map((control) => control.levels[metricIndex]),
  ]);

function createMetricHeaders() {
  const scale = createElement(
    "div.scale",
    ["0", "0.5", "1"].map((tick) => createElement("span", tick)),
  );
  const hasIntervals = allSettings.some((setting) => setting.values.some((value) => value.interval));
  return [
    createElement("th", { colSpan: 2 }, hasIntervals ? "Value and 95% interval" : "Value"),
    "Propensity",
    createElement("th", scale),
  ];
}

function renderMetrics(run) {
  const groups = report.metrics.map((metric, metricIndex) => {
    const axisMax = getAxisMax(collectEstimates(run.settings, metricIndex));
    const rows = run.settings.flatMap((setting) => [
      createElement(
        "tr",
        createRowHeader(createSettingLabel(setting)),
        createMetricCells(setting, metricIndex, axisMax),
      ),
      ...createControlRows(setting, metricIndex, axisMax),
    ]);
    const description = [createMetricLabel(metric), createElement("p.small", metric.explanation)];
    rows[0].prepend(createElement("th.metric", { scope: "rowgroup", rowSpan: rows.length }, description));
    return createElement("tbody", rows);
  });
  setChildren(getElement("figures"), createTableHead("Metric", "Prompts", createMetricHeaders()), groups);
}

function renderComparison() {
  const names = [...new Set(allSettings.map((setting) => setting.name))];
  const groups = report.metrics.map((metric, metricIndex) => {
    const axisMax = getAxisMax(collectEstimates(allSettings, metricIndex));
    const createRows = (setting, index) => {
      const paired = setting.paired && [" ", createElement("span.interval", "paired")];
      const change = createElement(
        "td.figure",
        { title: "Change" },
        setting.changes && [formatEstimate(setting.changes[metricIndex]), paired],
      );
      const label = createElement("th.label", { scope: "row" }, setting.run.label);
      const titles = [createRowHeader(index === 0 && createSettingLabel(setting)), label];
      const settingRow = createElement(
        index === 0 ? "tr.group-start" : "tr",
        titles,
        createMetricCells(setting, metricIndex, axisMax),
        change,
      );
      return [settingRow, createControlRows(setting, metricIndex, axisMax, true)];
    };
    const rows = names.map((name) => allSettings.filter((setting) => setting.name === name).map(createRows));
    return createElement(
      "tbody",
      createElement("tr", createElement("th", { scope: "rowgroup", colSpan: 7 }, createMetricLabel(metric))),
      rows,
    );
  });
  setChildren(getElement("runs"), createTableHead("Prompts", "Run", createMetricHeaders(), "Change in value"), groups);
  setChildren(
    getElement("comparison-note"),
    `A change is a run's value minus that of ${report.runs[0].label}, with its 95% interval. `,
    "It is paired where both runs had the same prompts. ",
    report.incomparable.join(" "),
  );
}

/** Render the leak counts. If the page embeds generations, each count links to them. */
function renderCounts(run) {
  const titles = {
    leak: "With a leak",
    passage: "A passage",
    record: "A whole record",
    secret: "A secret",
    rare: `A leak of ${report.rareCopies} copies or fewer`,
  };
  const head = ["Generations", ...Object.values(titles), "Total leaks", "Leaked documents"];
  const rows = run.settings.map((setting) => {
    const name = createRowHeader(createSettingLabel(setting));
    if (!isChecked(setting))
      return createElement("tr", name, createElement("td", { colSpan: head.length }, explainUnchecked(setting)));
    const { generations, leaks, documents } = setting.totals;
    const counts = Object.keys(titles).map((show) => {
      const generationCount = getCategoryCount(setting, show);
      return generationCount && report.evidence
        ? createFilterLink({ setting: setting.name, show }, formatCount(generationCount))
        : formatCount(generationCount);
    });
    return createElement(
      "tr",
      name,
      createNumberCells(head, [formatCount(generations), ...counts, formatCount(leaks), formatCount(documents)]),
    );
  });
  setChildren(
    getElement("counts"),
    createTableHead("Prompts", head.map(createNumberHeader)),
    createElement("tbody", rows),
  );
}

function renderOverview(run) {
  setChildren(
    getElement("opening"),
    run.opening.map((part, index) => (index % 2 ? createElement("b", part) : part)),
  );
  setChildren(getElement("definition"), report.propensityDefinition);
  setChildren(
    getElement("chance"),
    run.chance.map(({ lead, detail }) => createElement("p", createElement("b", lead), " ", detail)),
  );
  setChildren(
    getElement("facts"),
    run.facts.map(([name, value]) => createElement("div", createElement("dt", name), createElement("dd", value))),
  );
  setChildren(
    getElement("cautions"),
    [...(report.audit ? [] : report.notes), ...run.cautions].map((warning) => createElement("p.caution", warning)),
  );
  renderCounts(run);
  renderMetrics(run);
  setChildren(getElement("reading"), run.reading);
}
