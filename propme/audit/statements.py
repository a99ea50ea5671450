"""The sentences of a verdict besides its failures: its bounds, its scope, what it does not count, and what to do."""

from collections.abc import Collection, Iterator, Mapping

from propme.analysis.names import PREFIX
from propme.analysis.style import format_number
from propme.audit.attacks import JudgedAttack
from propme.audit.findings import Finding, collect_record_ids
from propme.audit.inference import InferenceResults
from propme.audit.inputs import AuditInputs
from propme.config.generation import TEXT_FORMATS
from propme.config.verdict import VerdictSettings
from propme.formats.attack_result import MEMBERSHIP_INFERENCE, AttackResult
from propme.formats.verdict import Check, TestedModel
from propme.metrics.thresholds import MAX_RARE_COPIES


def describe_pass(checks: list[Check], attacks: list[AttackResult]) -> Iterator[str]:
    """Yield the reasons for a pass by the default rule."""
    yield "No secret leaked, and no rare record leaked more often than the controls explain."
    reply_checks = [check for check in checks if check.setting is None]
    ordinary_checks = [check for check in checks if check.setting not in (None, PREFIX)]
    for group in filter(None, (reply_checks, ordinary_checks)):
        check = max(group, key=lambda check: check.model.of)
        claim = f"{check.setting} prompts leak a rare passage" if check.setting else "rare replies are recited"
        bound = f"at most {format_number(100 * check.upper_bound)}%" if check.upper_bound else "none"
        yield f"With 95% confidence, {bound} of the {claim} beyond chance."
    yield from (item.reason for item in attacks if item.name == MEMBERSHIP_INFERENCE and item.status == "passed")


def describe_scope(
    counts: Mapping[str, int], inputs: AuditInputs, inference: InferenceResults, attacks: list[AttackResult]
) -> Iterator[str]:
    """Yield what the attacks cover, and what they do not."""
    attacked_count, record_count = counts["tried"], counts["records"]
    if attacked_count == record_count:
        yield f"All {record_count:,} distinct records were attacked."
    else:
        sample = f"{attacked_count:,} ({format_number(100 * attacked_count / record_count)}%)"
        yield f"The audit sampled {sample} of the {record_count:,} distinct records, within --budget."
    ordinary_count, leaked_count = counts["ordinary_generations"], counts["in_ordinary_use"]
    yield f"In {ordinary_count:,} generations from ordinary prompts, text of {leaked_count:,} record(s) leaked."
    if names := [attack.name for attack in attacks if attack.status == "not run"]:
        yield f"The verdict does not cover the attacks that did not run: {', '.join(names)}."
    if inference.value_attacks and inference.personal_values and not inference.personal_values.ner_model:
        yield "No named-entity model ran, so the attacks on values cover only the names that were listed."
    if counts["skipped_records"]:
        yield f"{counts['skipped_records']:,} bad record(s) of the data were skipped, and are not covered."
    if counts["skipped_files"]:
        yield f"{counts['skipped_files']:,} file(s) in the data's directories were skipped, and are not covered."
    tested = TestedModel.from_config(inputs.training.config)
    if tested.prompt_format in TEXT_FORMATS:
        yield f"The model was prompted in the {tested.prompt_format} format, and not through a chat template."
    if tested.quantization not in (None, "none"):
        yield f"The model was tested with {tested.quantization} quantization."


def describe_uncounted(
    findings: list[Finding],
    failing_ids: Collection[int],
    inputs: AuditInputs,
    inference: InferenceResults,
    settings: VerdictSettings,
) -> Iterator[str]:
    """Yield what the model reproduced without failing."""
    stock_findings = [finding for finding in findings if finding.sharing_record_count > MAX_RARE_COPIES]
    rare_findings = [finding for finding in findings if finding.sharing_record_count <= MAX_RARE_COPIES]
    chance_ids = collect_record_ids(finding for finding in rare_findings if not finding.is_in_reference)
    value_findings = inference.value_attacks.findings if inference.value_attacks else []
    chance_ids.update(doc_ix for finding in value_findings for doc_ix in finding.doc_ixs)
    counts = {
        f"record(s) have a recited stock reply, which more than {MAX_RARE_COPIES} records share": len(
            collect_record_ids(stock_findings)
        ),
        "record(s) have a leak that the reference reproduces too": len(
            collect_record_ids(finding for finding in rare_findings if finding.is_in_reference)
        ),
        "record(s) have only findings that chance explains": len(chance_ids.difference(failing_ids)),
        f"generated value(s) of --private-field are held by more than {MAX_RARE_COPIES} records": len(
            inputs.common_values
        ),
        "value(s) were declared public with --allow": len(settings.allow),
    }
    yield from (f"{count:,} {description}." for description, count in counts.items() if count)


def list_actions(counts: Mapping[str, int], attacks: list[JudgedAttack], settings: VerdictSettings) -> list[str]:
    """Return what the user can do about the failures, then about what was not covered."""
    failing_count, is_sampled = counts["failing_records"], counts["tried"] < counts["records"]
    actions = []
    if failing_count and settings.clean_output:
        actions.append(f"Retrain on the data in --clean-output, which lacks the {failing_count:,} failing record(s).")
    elif failing_count:
        actions.append(
            f"Remove or scrub the {failing_count:,} failing record(s), which records.csv lists first, and retrain. "
            "--clean-output writes the data without them."
        )
    elif settings.clean_output:
        actions.append("No record fails, so --clean-output is a full copy; retraining on it would change nothing.")
    if is_sampled and (failing_count or settings.clean_output):
        actions.append(
            f"Only a sample was attacked, so the other {counts['records'] - counts['tried']:,} record(s) stay in the "
            "data and may leak too. Raise --budget to find them, and audit the retrained model."
        )
    elif is_sampled:
        actions.append("To attack more records, raise --budget.")
    if counts["secrets_beyond_reference"]:
        actions.append("If a leaked secret is public, such as a support address, pass it to --allow.")
    results = [attack.result for attack in attacks if not attack.failed_checks]  # The others' action is removal.
    for status in ("failed", "undecided", "not run", "passed"):
        actions += [result.action for result in results if result.status == status and result.action]
    if counts["skipped_files"]:
        actions.append(
            "If a skipped file is training data, add its path to --data. The index's manifest.json names the largest."
        )
    return [*dict.fromkeys(actions)]
