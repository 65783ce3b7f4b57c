"""See which dtype every PyTorch op ran in under mixed precision, and why."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._capture import Capture, capture

__version__ = "0.1.0"
__all__ = ["Capture", "capture"]

# Imported on first use, so that `import ampexplore` loads neither torch nor pandas.
_HOMES = {"Capture": "._capture", "capture": "._capture"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ampexplore' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext ampexplore`."""
    from .magic import AmpMagics

    shell.register_magics(AmpMagics)
