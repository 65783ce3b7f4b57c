"""See which dtype every PyTorch op ran in under mixed precision, and why."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from . import errors

if TYPE_CHECKING:
    from .api.capture import Capture, capture
    from .api.decomposition import Decomposition, decompose
    from .api.diagnose import assert_clean
    from .api.diff import Diff, diff
    from .api.load import load
    from .api.policy import policy
    from .api.record import record
    from .api.repair import Repair
    from .api.watch import watch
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
    "Capture": ".api.capture",
    "capture": ".api.capture",
    "Decomposition": ".api.decomposition",
    "decompose": ".api.decomposition",
    "Diff": ".api.diff",
    "diff": ".api.diff",
    "Repair": ".api.repair",
    "assert_clean": ".api.diagnose",
    "load": ".api.load",
    "policy": ".api.policy",
    "record": ".api.record",
    "watch": ".api.watch",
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
