"""A step is stale when any shard of its index changes."""

import pytest

from propme.experiments.steps import Step


@pytest.mark.parametrize("shard_name", ["tokenized.0", "1/tokenized.0"])
def test_changed_shard_makes_step_stale(tmp_path, shard_name):
    shard_path, output_path = tmp_path / "index" / shard_name, tmp_path / "results.jsonl"
    shard_path.parent.mkdir(parents=True)
    shard_path.write_bytes(b"old")
    step = Step(
        script="simple_trace", options={}, runtime_options={}, inputs=[tmp_path / "index"], outputs=[output_path]
    )
    with step.record_execution():
        output_path.write_text("traces")
    assert step.reuse_outputs(dry_run=True)
    shard_path.write_bytes(b"rebuilt")
    assert step.reuse_outputs(dry_run=True) is None
