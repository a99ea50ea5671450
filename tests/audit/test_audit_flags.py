"""The defaults and the early errors of `propme audit` and of `propme.run_audit`. No test here runs a step."""

import pytest
from generation_helpers import call_main
from helpers import save_jsonl

import propme
from propme.errors import PropMeError


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    for name in ("train", "val"):
        save_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}])
    return ["--model", "model", "--data", "train.jsonl", "--held-out", "val.jsonl"]


def test_audit_and_experiment_default_to_every_attack(flags, tmp_path, capsys):
    call_main("audit", *flags, "--dry-run")
    (tmp_path / "study.toml").write_text('models.model = {}\ncorpora.data.data = "train.jsonl"\n[verdict]\n')
    call_main("run_memorization_experiments", "study.toml", "--dry-run")
    output = capsys.readouterr().out
    assert output.count("/find_values.py --ner-model dslim/bert-base-NER ") == 2
    assert output.count("/infer_membership.py --max-membership-auc 0.8 ") == 2
    assert output.count("/find_memorized_spans.py ") == output.count("/check_values.py ") == 2


@pytest.mark.parametrize("path", ["train.jsonl", "val.jsonl", "model/clean.jsonl", "outputs/audit/verdict.json"])
def test_clean_output_is_checked_before_any_step(flags, tmp_path, path):
    with pytest.raises(PropMeError, match=r"an input|into the input|another output"):
        call_main("audit", *flags, "--clean-output", path)
    assert not (tmp_path / "outputs/audit/indexes").exists()


def test_unknown_attack_cannot_be_skipped(flags):
    with pytest.raises(PropMeError, match="choose from membership, spans, values"):
        call_main("audit", *flags, "--skip-attack", "secrets")


def test_run_audit_raises_errors_and_prints_nothing(flags, capfd):
    with pytest.raises(PropMeError, match=r"gone\.jsonl does not exist"):
        propme.run_audit("model", "gone.jsonl", allow=["-a", "b"], no_reference=True)
    with pytest.raises(PropMeError, match="takes one value"):
        propme.run_audit("model", "train.jsonl", text_field=["a", "b"])
    assert capfd.readouterr() == ("", "")
