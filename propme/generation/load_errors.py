"""Convert a failure to load a model to a one-line error with a hint."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from propme.errors import PropMeError

WEIGHT_MISMATCH_HINT = (
    "its weights do not fit the model; check that they are complete, and an adapter's base_model_name_or_path"
)
QUANTIZATION_HINT = "transformers cannot run this quantization; serve the model and use generate_vllm.py"
PROMPT_ADAPTER_HINT = "serve it, and use generate_vllm.py"
OFFLOAD_HINT = (
    "it does not fit in the free memory; free some, or try --dtype bfloat16, or a server with generate_vllm.py"
)
INCOMPLETE_MODEL_HINT = "specify a complete model that generates text"

# transformers wraps most failures in a plain OSError or ValueError, so the cause is only in the exception chain. Each
# pattern is searched in the chain's class names and messages. The first match selects the hint.
_HINTS_BY_PATTERN = {
    r"OutOfMemoryError|(CUDA|MPS|HIP|XPU).*out of memory": (
        "it does not fit in the GPU's free memory; free some, or try --dtype bfloat16, another --device, "
        "or a server with generate_vllm.py"
    ),
    r"MemoryError|(can't|Cannot) allocate memory": (
        "it does not fit in this machine's memory; allocate more, or try --dtype bfloat16"
    ),
    r"No space left on device|Disk quota exceeded": "free some disk space, or set HF_HOME to a larger disk",
    r"PermissionError": "obtain read permission for its files, or set HF_HOME to a directory that you own",
    r"GatedRepoError": "ask for access on the model's page on the Hub, and run `hf auth login`",
    r"RevisionNotFoundError": "name one of the model's branches, tags or commits in --revision",
    r"RepositoryNotFoundError|HFValidationError": (
        "there is no such directory or model; check the name, and run `hf auth login` for a private model"
    ),
    r"LocalEntryNotFoundError|OfflineModeIsEnabled|ConnectError|Timeout": (
        "it is not in the cache, and the Hub is unreachable; check the name, and fetch it with `hf download` "
        "where there is a network"
    ),
    r"size mismatch|Target modules|No modules were targeted": WEIGHT_MISMATCH_HINT,
    r"trust_remote_code": "PropMe never runs a model's own code; serve it, and use generate_vllm.py",
    r"does not recognize this architecture": "upgrade transformers, or serve the model and use generate_vllm.py",
    r"Unrecognized configuration class": INCOMPLETE_MODEL_HINT,
    r"ImportError|ModuleNotFoundError": "install the package that it needs",
    r"SafetensorError|UnpicklingError|JSONDecodeError|PytorchStreamReader": (
        "a file is damaged or only a Git LFS pointer; copy or download the model again"
    ),
}
_DEFAULT_HINT = "check that it contains a config.json, weights and a tokenizer, as save_pretrained writes them"


class ModelLoadError(ValueError):
    """A load failure that PropMe detects itself. `hint` tells the user how to fix it."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


@contextmanager
def translate_load_errors(name: str, revision: str | None, alternative_hint: str = "") -> Iterator[None]:
    """Convert a failure to load `name` to a one-line PropMeError, with a hint that depends on the cause."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except PropMeError:
        raise
    except Exception as error:  # The Hub client, safetensors and tokenizers each raise classes of their own.
        cause = str(error).strip().partition("\n")[0][:300]
        model_description = repr(name) + (f" at revision {revision!r}" if revision else "")
        hint = f"{get_load_hint(error)}; or {alternative_hint}" if alternative_hint else get_load_hint(error)
        raise PropMeError(f"cannot load {model_description} ({cause}); {hint}") from None


def get_load_hint(error: BaseException) -> str:
    """Return the hint that tells the user how to fix the load failure `error`."""
    if isinstance(error, ModelLoadError):
        return error.hint
    chain_text = "\n".join(f"{type(cause).__name__}: {cause}" for cause in _iter_exception_chain(error))
    return next((hint for pattern, hint in _HINTS_BY_PATTERN.items() if re.search(pattern, chain_text)), _DEFAULT_HINT)


def _iter_exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
