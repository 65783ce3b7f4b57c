"""See which dtype every PyTorch op ran in under mixed precision, and why."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from . import errors

if TYPE_CHECKING:
    from ._capture import Capture, capture
    from ._decomposition import Decomposition, decompose
    from ._diagnose import assert_clean
    from ._diff import Diff, diff
    from ._load import load
    from ._policy import policy
    from ._record import record
    from ._repair import Repair
    from ._watch import watch
    from .errors import StaleCapture
    from .model.finding import Finding
    from .trace.overrides import override, preserve

__version__ = "0.1.0"
__all__ = [
    "Capture",
    "Decomposition",
    "Diff",
    "Finding",
    "Repair",
    "StaleCapture",
    "assert_clean",
    "capture",
    "decompose",
    "diff",
    "load",
    "override",
    "policy",
    "preserve",
    "record",
    "watch",
]

# Imported on first use, so that `import ampexplore` loads neither torch nor pandas.
_HOMES = {
    "Capture": "._capture",
    "capture": "._capture",
    "Decomposition": "._decomposition",
    "decompose": "._decomposition",
    "Diff": "._diff",
    "diff": "._diff",
    "Repair": "._repair",
    "assert_clean": "._diagnose",
    "load": "._load",
    "policy": "._policy",
    "record": "._record",
    "watch": "._watch",
    "StaleCapture": ".errors",
    "Finding": ".model.finding",
    "override": ".trace.overrides",
    "preserve": ".trace.overrides",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ampexplore' has no attribute {name!r}")
    with errors.resting_on_torch(f"ampexplore.{name}"):
        return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext ampexplore`."""
    from .magic import AmpMagics

    shell.register_magics(AmpMagics)
