// DOM helpers for all pages. Text is inserted only as text nodes: no function here parses HTML.

const getElement = (id) => document.getElementById(id);
const formatCount = (number) => number.toLocaleString("en-US");
const formatQuantity = (number, singular, plural = `${singular}s`) =>
  `${formatCount(number)} ${number === 1 ? singular : plural}`;
// The form in which a search compares texts: without case, Unicode normalization and differences in whitespace.
const normalizeText = (text) => text.normalize("NFKC").toLowerCase().replace(/\s+/g, " ");
const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

/** Return an element: `createElement("td.wide", {colSpan: 2}, "text", child)`. Properties and children are optional. */
function createElement(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { variables = {}, ...properties } = children.shift();
    Object.assign(node, properties);
    for (const [key, value] of Object.entries(variables)) node.style.setProperty(`--${key}`, value);
  }
  return setChildren(node, children);
}

function setChildren(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const createRowHeader = (...children) => createElement("th", { scope: "row" }, children);
// Narrow viewports hide the table head, and each cell shows its `title` attribute instead.
const createNumberCells = (titles, contents) =>
  contents.map((content, index) => createElement("td.number", { title: titles[index] }, content));
const createNumberHeader = (title) => createElement("th.number", title);

function createTableHead(...cells) {
  return createElement(
    "thead",
    createElement(
      "tr",
      cells.flat().map((cell) => (cell instanceof Node ? cell : createElement("th", cell))),
    ),
  );
}

/** Set the options of `select` from [value, label] pairs, and hide its label unless `isVisible`. */
function setOptions(select, options, isVisible = true) {
  const newOptions = options.map(([value, label]) => new Option(label, value));
  // Replacing the options of a select that is open would close it and discard the user's typed input.
  const isSame =
    newOptions.length === select.length && newOptions.every((option, index) => option.isEqualNode(select[index]));
  if (!isSame) setChildren(select, newOptions);
  select.closest("label").hidden = !isVisible;
}

const createSection = (id, title, ...children) =>
  createElement("section", { id }, createElement("h2", { tabIndex: -1 }, title), children);

/** Return a table of `rows` whose cells stack in a narrow viewport. */
const createTable = (id, titles, rows) =>
  createElement("table.stacks", { id }, createTableHead(titles), createElement("tbody", rows));

const createStatusBadge = (status) => createElement(`span.result-badge.${status.replace(" ", "-")}`, status);
