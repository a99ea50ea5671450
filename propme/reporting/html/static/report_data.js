// The report's data, which all other scripts of the page read.

const report = JSON.parse(document.getElementById("data").textContent);
const allSettings = report.runs.flatMap((run) => run.settings.map((setting) => Object.assign(setting, { run })));
const hasMultipleRuns = report.runs.length > 1;

function createSettingLabel(setting) {
  return createElement(
    "span.setting",
    { title: setting.explanation, variables: { colour: setting.colour } },
    setting.title,
  );
}
