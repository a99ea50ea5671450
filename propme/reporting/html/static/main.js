// Entry point. Renders the page from the URL hash on load, and after each input event or history navigation.

if (!hasMultipleRuns) getElement("comparison").remove();
if (!hasExtraction) getElement("extraction").remove();
if (!report.evidence) for (const section of document.querySelectorAll(".evidence")) section.remove();
if (report.audit) renderAudit(report.audit);

const controls = document.querySelectorAll("select, input");

function renderPage() {
  const run = getCurrentRun();
  const sections = [...document.querySelectorAll("main > section:has(> h2, > .heading)")];
  setChildren(
    document.querySelector("nav"),
    sections.map((section) =>
      createLink({ at: section.id, cards: getState().cards }, section.querySelector("h2").textContent),
    ),
  );
  renderOverview(run);
  if (hasExtraction) renderExtraction(run);
  if (report.evidence) {
    renderGenerations(run);
    renderRankings(run);
  }
  if (report.records?.length) renderFindings();
  const values = { ...getState(), run: run.label };
  for (const control of controls) {
    const value = values[control.name] ?? "";
    if (control.value !== value) control.value = value; // A redundant assignment would move the text cursor.
  }
}

/** Render the page and scroll. A visited history entry has a state, and the browser restores its scroll position. */
function handleNavigation() {
  renderPage();
  if (!history.state) scrollToTarget();
  history.replaceState("seen", "");
}

/** Store the value of `control` in the hash. Consecutive keystrokes in the search box share one history entry. */
function handleInput(control) {
  const isTyping = control.name === "search" && history.state === "typing";
  const runSpecificFilters = control.name === "run" && { document: "", source: "", domain: "" };
  const hash = buildHash({ [control.name]: control.value, line: "", record: "", ...runSpecificFilters });
  history[isTyping ? "replaceState" : "pushState"](control.name === "search" ? "typing" : "seen", "", hash);
  renderPage();
}

for (const select of document.querySelectorAll("[name=run]")) {
  setOptions(
    select,
    report.runs.map((run) => [run.label, run.label]),
    hasMultipleRuns,
  );
}
for (const control of controls) control.oninput = () => handleInput(control);
getElement("filters")?.addEventListener("submit", (event) => event.preventDefault());
getElement("more")?.addEventListener("click", showMoreCards);

if (hasMultipleRuns) renderComparison();
if (report.evidence) renderCoverage();
setChildren(
  getElement("footer"),
  `Made with PropMe ${report.version}. This file is self-contained, and makes no network request.`,
);

window.onbeforeprint = expandExcerptsForPrint;
window.onhashchange = handleNavigation;
handleNavigation();
