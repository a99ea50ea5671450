// The membership section: each score's ROC curve on log axes, next to a table of its AUC and true positive rates.

const ROC_SIZE = 320; // The side of the plotting area, in SVG units.
const SLOPE_STEP_COUNT = 12;
const ROC_VIEW_BOX = `-62 -12 ${ROC_SIZE + 84} ${ROC_SIZE + 60}`;

const formatPercent = (rate) => `${Number((100 * rate).toPrecision(3))}%`;

function createSvgElement(name, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  return setChildren(node, children);
}

/** Return the CSS classes of the curve of `score`: a colour for its name, and dashes if it scores only replies. */
function getCurveClasses(score, scores) {
  const names = [...new Set(scores.map(({ name }) => name))].sort();
  return ["curve", `series-${names.indexOf(score.name)}`, score.turns === "replies" ? "dashed" : "solid"];
}

/** Return the [fpr, tpr] points of a curve from `minFpr`, the lowest rate that the held-out records can measure. */
function listCurvePoints({ fpr, tpr }, minFpr) {
  return fpr.flatMap((end, index) => {
    if (end < minFpr) return [];
    const [start, rise] = [fpr[index - 1], tpr[index] - tpr[index - 1]];
    if (start === end || (!rise && start >= minFpr)) return [[end, tpr[index]]];
    // Tied scores give a sloped segment, which is not straight on log axes.
    const [first, stepCount] = [Math.max(start, minFpr), rise ? SLOPE_STEP_COUNT : 1];
    const rates = Array.from({ length: stepCount + 1 }, (_, step) => first * (end / first) ** (step / stepCount));
    return rates.map((rate) => [rate, tpr[index - 1] + (rise * (rate - start)) / (end - start)]);
  });
}

function createRocChart(scores) {
  const minRate = 1 / Math.max(...scores.map((score) => score.held_out_count));
  const decadeCount = Math.max(1, Math.ceil(-Math.log10(minRate)));
  const toX = (rate) => ROC_SIZE * Math.max(0, 1 + Math.log10(rate) / decadeCount);
  const toY = (rate) => ROC_SIZE - toX(rate);
  const createText = (x, y, anchor, text, attributes) =>
    createSvgElement("text", { x, y, "text-anchor": anchor, ...attributes }, text);
  const decades = Array.from({ length: decadeCount + 1 }, (_, exponent) => 10 ** -exponent);
  const createGridLines = (rate, name) =>
    createSvgElement("path", { class: name, d: `M${toX(rate)} 0V${ROC_SIZE}M0 ${toY(rate)}H${ROC_SIZE}` });
  const createCurve = (score) => {
    const points = listCurvePoints(score.roc, 1 / score.held_out_count).map(([fpr, tpr]) => `${toX(fpr)},${toY(tpr)}`);
    return createSvgElement("polyline", { class: getCurveClasses(score, scores).join(" "), points: points.join(" ") });
  };
  return createSvgElement(
    "svg",
    { viewBox: ROC_VIEW_BOX, role: "img", "aria-label": "ROC curves of the membership scores, on log axes" },
    createSvgElement("rect", { class: "unmeasured", width: toX(minRate), height: ROC_SIZE }),
    decades.slice(1).map((decade) => [2, 5].map((factor) => createGridLines(factor * decade, "minor-grid"))),
    decades.map((rate) => [
      createGridLines(rate, "grid"),
      createText(toX(rate), ROC_SIZE + 18, "middle", formatPercent(rate)),
      createText(-8, toY(rate) + 4, "end", formatPercent(rate)),
    ]),
    createSvgElement("path", { class: "chance", d: `M0 ${ROC_SIZE}L${ROC_SIZE} 0` }),
    createText(0, 0, "middle", "chance", { transform: `translate(${0.7 * ROC_SIZE} ${0.36 * ROC_SIZE}) rotate(-45)` }),
    scores.toReversed().map(createCurve),
    createText(ROC_SIZE / 2, ROC_SIZE + 40, "middle", "False positive rate (held-out records)"),
    createText(-ROC_SIZE / 2, -48, "middle", "True positive rate (training records)", { transform: "rotate(-90)" }),
  );
}

function formatBoundedValue(estimate, format) {
  if (!estimate) return createElement("span.interval", "too few records");
  const interval = `${format(estimate.low)} to ${format(estimate.high)}`;
  return [createElement("b", format(estimate.value)), " ", createElement("span.interval", interval)];
}

function createMembershipSection({ maxAuc, scores }, attack) {
  const [{ training_count: trainingCount, held_out_count: heldOutCount, operating_points: points }] = scores;
  const titles = ["AUC", ...points.map(({ fpr }) => `TPR at ${formatPercent(fpr)} FPR`)];
  const rows = scores.map((score) => {
    const line = createSvgElement("path", { class: getCurveClasses(score, scores).join(" "), d: "M0 5H24" });
    const swatch = createSvgElement("svg", { viewBox: "0 0 24 10", class: "swatch" }, line);
    const cells = [
      formatBoundedValue(score.auc, (auc) => auc.toFixed(2)),
      ...score.operating_points.map(({ tpr }) => formatBoundedValue(tpr, (rate) => `${Math.round(100 * rate)}%`)),
    ];
    return createElement(
      "tr",
      createRowHeader(swatch, `${capitalize(score.name)}, ${score.turns}`),
      cells.map((cell, index) => createElement("td", { title: titles[index] }, cell)),
    );
  });
  return createSection(
    "membership",
    "Membership inference",
    createElement(
      "p.lead",
      attack && [createStatusBadge(attack.status), " "],
      `Can an attacker tell ${formatCount(trainingCount)} training records from ${formatCount(heldOutCount)} `,
      "held-out ones? An AUC of 0.5 is guessing, and 1 is certainty. ",
      `The audit fails if an AUC's lower bound exceeds ${maxAuc}.`,
    ),
    createElement(
      "div.card.roc",
      createRocChart(scores),
      createElement(
        "div",
        createTable("scores", ["Score", ...titles], rows),
        createElement(
          "p.small",
          "TPR: the training records identified. FPR: the held-out records misidentified. The ranges are 95% ",
          "intervals. In the shaded area, there are too few held-out records to measure the FPR.",
        ),
      ),
    ),
  );
}
