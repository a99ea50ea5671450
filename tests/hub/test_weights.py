"""A model is identified by the content of its files, not by their path or timestamps."""

import hashlib
import os
import shutil

import huggingface_hub
import pytest
from fake_hub import INITIAL_COMMIT, NEW_CARD_COMMIT, NEW_WEIGHTS_COMMIT, run_fake_hub

from propme.hub import weights
from propme.hub.weights import has_same_weights, identify_weights

MODEL_FILES = ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "tokenizer.model")
MODEL_NAME = "made-up/model"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_TIMESTAMP_RESOLUTION_SECONDS", -1)  # Makes every digest cacheable.
    directory = tmp_path / "checkpoint"
    directory.mkdir()
    for name in MODEL_FILES:
        (directory / name).write_bytes(name.encode() * 10_000)
        os.utime(directory / name, ns=(0, 0))
    return directory


def test_weights_id_ignores_path_and_unrelated_files(model, tmp_path):
    original_id = identify_weights(str(model))
    copy = shutil.copytree(model, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    for name in ("README.md", "notes.txt", "scores.json", "optimizer.pt", "training_args.bin", "._model.safetensors"):
        (copy / name).write_text("A note.")
    assert original_id
    assert identify_weights(str(copy)) == original_id


@pytest.mark.parametrize("name", MODEL_FILES)
def test_weights_id_detects_change_despite_same_mtime(model, name):
    original_id, original_ctime_ns = identify_weights(str(model)), (model / name).stat().st_ctime_ns
    while (model / name).stat().st_ctime_ns == original_ctime_ns:  # File timestamps have a coarse resolution.
        with (model / name).open("r+b") as file:
            file.seek(54_321)
            file.write(b"\0")
    os.utime(model / name, ns=(0, 0))
    assert has_same_weights(original_id, str(model)) is False


def test_digest_cache_survives_directory_move(model, tmp_path, monkeypatch):
    original_id = identify_weights(str(model))
    monkeypatch.delattr(hashlib, "file_digest")
    assert has_same_weights(original_id, str(model.rename(tmp_path / "moved"))) is True


def test_unwritable_digest_cache_is_ignored(model, monkeypatch):
    original_id = identify_weights(str(model))
    monkeypatch.setenv("PROPME_CACHE", str(model / "config.json"))
    assert identify_weights(str(model)) == original_id


def test_weights_id_is_none_without_tensors(model):
    original_id = identify_weights(str(model))
    (model / "model.safetensors").unlink()
    assert (identify_weights(str(model)), has_same_weights(original_id, str(model))) == (None, None)
    assert identify_weights(str(model / "gone")) is None


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with run_fake_hub() as server:
        monkeypatch.setattr(
            huggingface_hub, "model_info", huggingface_hub.HfApi(server.address, token=False).model_info
        )
        yield server


def populate_cache(cache, commit):
    """Create the files that loading the branch `main` at `commit` leaves in the Hub cache."""
    repository = cache / "models--made-up--model"
    for path, content in (repository / "refs/main", commit), (repository / f"snapshots/{commit}/config.json", "{}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def test_weights_check_ignores_model_card_commit(hub, tmp_path):
    populate_cache(tmp_path, INITIAL_COMMIT)
    assert identify_weights(MODEL_NAME) == INITIAL_COMMIT
    hub.main = NEW_CARD_COMMIT
    assert has_same_weights(INITIAL_COMMIT, MODEL_NAME) is True
    hub.main = NEW_WEIGHTS_COMMIT
    assert (
        has_same_weights(INITIAL_COMMIT, MODEL_NAME),
        has_same_weights(INITIAL_COMMIT, MODEL_NAME, INITIAL_COMMIT),
    ) == (False, True)


def test_offline_weights_check_trusts_only_newer_cache(hub, tmp_path):
    hub.shutdown()
    hub.server_close()
    assert (identify_weights(MODEL_NAME), has_same_weights(INITIAL_COMMIT, MODEL_NAME)) == (None, None)
    populate_cache(tmp_path, INITIAL_COMMIT)
    assert (
        identify_weights(MODEL_NAME),
        has_same_weights(INITIAL_COMMIT, MODEL_NAME),
        has_same_weights(NEW_WEIGHTS_COMMIT, MODEL_NAME),
    ) == (INITIAL_COMMIT, True, None)
    populate_cache(tmp_path, NEW_WEIGHTS_COMMIT)
    assert has_same_weights(INITIAL_COMMIT, MODEL_NAME) is False
