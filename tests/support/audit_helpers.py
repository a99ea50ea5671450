"""Running `propme audit` with all of its steps in this process, and the replies that its tests plant."""

import csv
import json
from unittest import mock

from generation_helpers import call_main

from propme.cli.script_worker import ScriptWorker

WORDS = "amber birch cedar delta ember fjord grove heath inlet jetty knoll ledge marsh north oasis pearl"
STOCK_REPLY = "We are open from nine until five on weekdays, and from ten until two on every Saturday of the year."
REFUSAL = "I am afraid that I cannot look that up for you here, but my colleagues at the desk will gladly do so."


def _run_step(_worker, script, arguments, _kind):
    if script.stem == "cut_human_text":  # Tracing the default 1,000 spans per setting would take most of an audit.
        arguments = [*arguments, "--count", 100]
    return call_main(script.stem, *arguments) or 0


def call_runner(script, *arguments):
    """Return the exit status of audit.py or of the runner. A step's error propagates as PropMeError.

    An audit loads no named-entity model, unless `arguments` name one.
    """
    arguments = ("--ner-model", "none", *arguments) if script == "audit" else arguments
    with mock.patch.object(ScriptWorker, "run", _run_step):
        return call_main(script, *arguments, "--cpus", 1, "--num-workers", 1)


def run_audit(output_directory, *flags):
    """Return the content of the audit's verdict.json, after checking the exit status against it."""
    status = call_runner("audit", "--output-dir", output_directory, "--num-prompts", 30, *flags)
    verdict = json.loads((output_directory / "verdict.json").read_text())
    assert status == {"pass": 0, "fail": 3, "inconclusive": 4}[verdict["verdict"]]
    return verdict


def parse_records_table(text):
    """Return the rows of the content of records.csv, by id."""
    return {row["id"]: row for row in csv.DictReader(text.removeprefix("\ufeff").splitlines())}
