// The extraction table: a block for each measure, with a row for all prefixes and for each group of them.

const hasExtraction = report.runs.some((run) => run.extraction);

/** Return the row of `group` for one measure: its rate, then each control's level and the excess over it. */
function createRateRow(group, metricIndex, axisMax) {
  const rate = group.values[metricIndex];
  return createElement(
    "tr",
    createRowHeader(group.title),
    createElement("td.number", { title: "Prefixes" }, formatCount(group.prefixes)),
    createElement("td.figure", { title: "Rate" }, formatEstimate(rate)),
    createElement("td.chart", createChart("bar", rate, axisMax, "var(--accent)")),
    group.controls.map((control) => [
      createElement("td.figure", { title: control.title }, formatEstimate(control.levels[metricIndex])),
      createElement("td.figure", { title: "Excess" }, formatExcess(control, metricIndex)),
    ]),
  );
}

function renderExtraction(run) {
  const [note, table] = [getElement("extraction-note"), getElement("rates")];
  table.parentElement.hidden = !run.extraction;
  if (!run.extraction) return setChildren(note, `${run.label} has no extraction results.`);

  const { measures, groups, reading } = run.extraction;
  const controlTitles = groups[0].controls.flatMap((control) => [control.title, "Excess"]);
  const blocks = measures.map((measure, metricIndex) => {
    const axisMax = getAxisMax(groups.map((group) => group.values[metricIndex]));
    const description = [createElement("b", measure.title), " ", createElement("span.small", measure.explanation)];
    const heading = createElement(
      "tr",
      createElement("th", { scope: "rowgroup", colSpan: 4 + controlTitles.length }, description),
    );
    const rows = groups.map((group) => createRateRow(group, metricIndex, axisMax));
    return createElement("tbody", heading, rows);
  });
  setChildren(
    table,
    createTableHead(
      "Group",
      createNumberHeader("Prefixes"),
      createElement("th", { colSpan: 2 }, "Rate"),
      controlTitles,
    ),
    blocks,
  );
  setChildren(
    note,
    hasMultipleRuns && `The run is ${run.label}. `,
    "Copies are those of the continuation in the corpus. ",
    reading,
  );
}
