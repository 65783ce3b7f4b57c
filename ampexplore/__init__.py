"""See which dtype every PyTorch op ran in under mixed precision, and why."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from . import errors
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from .api.assertion import assert_clean as assert_clean
    from .api.capture import Capture as Capture
    from .api.capture import capture as capture
    from .api.capture import compare as compare
    from .api.capture import decompose as decompose
    from .api.capture import diff as diff
    from .api.capture import load as load
    from .api.comparison import Comparison as Comparison
    from .api.decomposition import Decomposition as Decomposition
    from .api.diff import Diff as Diff
    from .api.op_check import OpCheck as OpCheck
    from .api.op_check import check_op as check_op
    from .api.plan import Plan as Plan
    from .api.policy import policy as policy
    from .api.record import record as record
    from .api.repair import Repair as Repair
    from .api.watch import watch as watch
    from .errors import StaleCapture as StaleCapture
    from .model.finding import Finding as Finding
    from .runtime.overrides import override as override
    from .runtime.overrides import preserve as preserve

# Imported on first use, so that `import ampexplore` loads neither torch nor pandas.
_HOMES = {
    "Capture": ".api.capture",
    "capture": ".api.capture",
    "compare": ".api.capture",
    "Comparison": ".api.comparison",
    "decompose": ".api.capture",
    "load": ".api.capture",
    "Decomposition": ".api.decomposition",
    "Diff": ".api.diff",
    "diff": ".api.capture",
    "OpCheck": ".api.op_check",
    "check_op": ".api.op_check",
    "Plan": ".api.plan",
    "Repair": ".api.repair",
    "assert_clean": ".api.assertion",
    "policy": ".api.policy",
    "record": ".api.record",
    "watch": ".api.watch",
    "StaleCapture": ".errors",
    "Finding": ".model.finding",
    "override": ".runtime.overrides",
    "preserve": ".runtime.overrides",
}
__all__ = sorted(_HOMES)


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
