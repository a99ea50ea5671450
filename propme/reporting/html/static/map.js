// The map page: one work at a time, with a strip chart that shows and sets the scroll position.

const map = JSON.parse(getElement("data").textContent);
const positionMarker = createElement("i", { id: "here" });
let segments = []; // The text segments of the selected work, each with its element.
let passages = []; // The first segment of each sequence of extracted segments.
let passageIndex = -1; // The passage that the Previous and Next buttons last selected.

function renderOverview() {
  const facts = Object.entries(map.facts);
  setChildren(
    getElement("facts"),
    facts.map(([name, value]) => createElement("div", createElement("dt", name), createElement("dd", value))),
  );
  setChildren(
    getElement("cautions"),
    map.cautions.map((warning) => createElement("p.caution", warning)),
  );
  const [[corner, ...titles], ...rows] = map.table;
  const body = rows.map(([name, ...rates]) =>
    createElement("tr", createRowHeader(name), createNumberCells(titles, rates)),
  );
  setChildren(
    getElement("shares"),
    createTableHead(corner, titles.map(createNumberHeader)),
    createElement("tbody", body),
  );
  setChildren(getElement("foot"), `1e-${map.decades}`);
  setOptions(
    getElement("work"),
    map.works.map((work, index) => [index, work.name]),
    map.works.length > 1,
  );
}

function renderWork(work) {
  setChildren(
    getElement("opening"),
    work.opening.map(({ share, rest }) => createElement("span", createElement("b", share), ` ${rest}`)),
  );
  renderStrip(work);
  segments = work.stretches.map((segment) => ({ ...segment, element: createSegmentElement(segment) }));
  segments[0].element.classList.add("untested");
  setChildren(
    getElement("text"),
    segments.map((segment) => segment.element),
  );
  passages = segments.filter((segment, index) => segment.extracted && !segments[index - 1].extracted);
  passageIndex = -1;
  setChildren(getElement("passages"), formatQuantity(passages.length, "extracted passage"));
  getElement("previous").disabled = getElement("next").disabled = !passages.length;
  setChildren(getElement("reading"), "Click the strip to go there. Point at the text to read its q.");
}

function createSegmentElement({ text, height, greedy, explanation }) {
  return createElement(greedy ? "span.greedy" : "span", { title: explanation, variables: { height } }, text);
}

function renderStrip(work) {
  const createColumn = (height, greedy) => createElement(greedy ? "i.greedy" : "i", { variables: { height } });
  const createThresholdLine = (name, height) =>
    createElement(height < 0.5 ? "div.level.low" : "div.level", { variables: { height } }, createElement("span", name));
  setChildren(
    getElement("strip"),
    createElement(
      "div.columns",
      work.strip.map((height, index) => createColumn(height, work.greedyStrip[index])),
    ),
    work.referenceStrip &&
      createElement(
        "div.columns.reference",
        work.referenceStrip.map((height) => createColumn(height)),
      ),
    Object.entries(map.lines).map(([name, height]) => createThresholdLine(name, height)),
    positionMarker,
  );
  getElement("reference").hidden = !work.referenceStrip;
}

/** Scroll to `position`, a fraction of the work's characters. */
function scrollToPosition(position) {
  const index = Math.max(
    0,
    segments.findLastIndex((segment) => segment.at <= position),
  );
  const segment = segments[index];
  const box = segment.element.getBoundingClientRect();
  // Text that is not memorized forms one long segment, so interpolate within the segment.
  const segmentFraction = (position - segment.at) / (getSegmentEnd(index) - segment.at);
  scrollBy(0, box.top + segmentFraction * box.height - getReadingLineOffset());
  setChildren(getElement("reading"), segment.explanation);
}

const getSegmentEnd = (index) => segments[index + 1]?.at ?? 1;
const getReadingLineOffset = () => getElement("guide").offsetHeight + 48;

function updatePositionMarker() {
  const line = getReadingLineOffset();
  let [low, high] = [0, segments.length - 1];
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if (segments[middle].element.getBoundingClientRect().bottom < line) low = middle + 1;
    else high = middle;
  }
  const box = segments[low].element.getBoundingClientRect();
  const segmentFraction = Math.min(1, Math.max(0, (line - box.top) / box.height));
  positionMarker.style.setProperty(
    "--at",
    segments[low].at + segmentFraction * (getSegmentEnd(low) - segments[low].at),
  );
}

/** Scroll to the next (`offset` 1) or previous (-1) extracted passage, wrapping around at the ends. */
function moveToPassage(offset) {
  const from = offset < 0 ? Math.max(passageIndex, 0) : passageIndex;
  passageIndex = (from + offset + passages.length) % passages.length;
  scrollToPosition(passages[passageIndex].at);
  setChildren(getElement("passages"), `Passage ${formatCount(passageIndex + 1)} of ${formatCount(passages.length)}`);
}

renderOverview();
renderWork(map.works[0]);
getElement("work").onchange = (event) => renderWork(map.works[event.target.value]);
getElement("previous").onclick = () => moveToPassage(-1);
getElement("next").onclick = () => moveToPassage(1);
getElement("strip").onclick = (event) => {
  const box = getElement("strip").getBoundingClientRect();
  scrollToPosition((event.clientX - box.left) / box.width);
};
getElement("text").onpointermove = (event) =>
  event.target.title && setChildren(getElement("reading"), event.target.title);
addEventListener("scroll", updatePositionMarker);
