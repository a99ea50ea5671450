"""PropMe: how much training data a language model can be made to leak, and how much it tends to.

See docs/api.md for examples. The public names are imported lazily, to reduce the startup time of scripts.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from propme.analysis.propensity import propensity
    from propme.api import Traces, build_index, trace
    from propme.audit.process import run_audit
    from propme.config.tracing import TraceSettings
    from propme.errors import PropMeError
    from propme.formats.verdict import Verdict
    from propme.index import Index

__version__ = "0.4.0"
__all__ = [
    "Index",
    "PropMeError",
    "TraceSettings",
    "Traces",
    "Verdict",
    "build_index",
    "propensity",
    "run_audit",
    "trace",
]
_DEFINING_MODULES = {
    "propensity": "propme.analysis.propensity",
    "PropMeError": "propme.errors",
    "run_audit": "propme.audit.process",
    "Verdict": "propme.formats.verdict",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'propme' has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINING_MODULES.get(name, "propme.api")), name)
