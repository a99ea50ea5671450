"""The files that are known to accompany a corpus without being part of it. No other file is skipped by its name."""

import fnmatch
import re
from collections.abc import Callable
from pathlib import Path

from propme.formats import index_paths
from propme.hub.weights import has_weight_files


def _compile_globs(globs: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs.split())))


# The state of version control, editors, caches, file systems and PropMe itself. These are neither searched nor listed.
_TOOL_STATE = _compile_globs(
    ".git .gitattributes .gitignore .gitkeep .gitmodules .github .hg .svn .dvc .cache .*_cache .huggingface .venv .tox "
    ".idea .vscode .ipynb_checkpoints __pycache__ .DS_Store ._* .Trash* .snapshot .nfs0* .*.crc lost+found "
    f".draft-* .*.done .*.label .scan_jobs.jsonl {index_paths.WORK_DIRECTORY}"
)
_SIDECARS = _compile_globs(
    "*_indexmap_*.npy *-document_index.npy *-sample_index.npy *-shuffle_index.npy label*mask*.npy meta.pkl "
    "_metadata _common_metadata *.md5 *.sha1 *.sha256 *.sha512 MD5SUMS SHA*SUMS *.dvc Thumbs.db desktop.ini "
    "slurm-*.out slurm-*.err nohup.out events.out.tfevents.* audit.log failed_*.log"
)
# A data file may have one of these names too, so its content decides.
_METADATA = _compile_globs("dataset_info*.json dataset_dict.json state.json *_stats.json package*.json tsconfig*.json")
_MODEL_CONFIGS = ("config.json", "adapter_config.json")
_MODEL_FILES = _compile_globs(
    "config.json *_config.json params.json tokenizer*.json special_tokens_map.json added_tokens.json vocab.json "
    "chat_template.json *.index.json trainer_state.json all_results.json train_results.json eval_results.json "
    "vocab.txt merges.txt README.md *.model *.tiktoken *.jinja *.safetensors *.gguf *.onnx *.msgpack *.pt *.pth "
    "*model*.bin tf_model*.h5 training_args.bin optimizer.bin modeling_*.py configuration_*.py tokenization_*.py"
)
_README_OR_LICENSE_STEMS = "README|LICEN[CS]E|CHANGELOG|COPYING|NOTICE|CITATION"
_README_OR_LICENSE = re.compile(
    rf"(?i:({_README_OR_LICENSE_STEMS})(\.(md|txt|rst|cff))?)|({_README_OR_LICENSE_STEMS})[_-][A-Za-z]+(\.(md|txt|rst))?"
)


def is_tool_state(name: str) -> bool:
    """Return whether the file or directory `name` is the internal state of a tool, such as `.git`."""
    return bool(_TOOL_STATE.fullmatch(name))


def is_readme_or_license(path: Path) -> bool:
    """Return whether `path` is a README, licence or similar file: LICENSE-MIT is, and notice_2021.txt is not."""
    return bool(_README_OR_LICENSE.fullmatch(path.name))


def is_sidecar(path: Path, has_text: Callable[[Path], bool]) -> bool:
    """Return whether `path` is a known sidecar. `has_text` returns whether a file has records with a text field."""
    if path.match("cache-*.arrow"):  # A copy that `datasets` keeps of the split in the same directory.
        return path.with_name("dataset_info.json").exists()
    is_olmo_metadata = path.name.endswith(".csv.gz") and path.with_suffix("").with_suffix(".npy").exists()
    if is_olmo_metadata or _METADATA.fullmatch(path.name):
        return not has_text(path)
    return bool(_SIDECARS.fullmatch(path.name))


def find_model_files(directory: Path, paths: list[Path]) -> set[Path]:
    """Return the `paths` that belong to a model saved in `directory`, which may also contain training data."""
    if any((directory / name).is_file() for name in _MODEL_CONFIGS) and has_weight_files(directory):
        return {path for path in paths if _MODEL_FILES.fullmatch(path.name)}
    return set()
