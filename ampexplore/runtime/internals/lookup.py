"""Finds a part of torch by its dotted name."""

from __future__ import annotations

import importlib
from typing import Any, NoReturn


def find(path: str) -> Any:
    """The object at this path, with the modules on the way imported."""
    found: Any = importlib.import_module(path.partition(".")[0])
    for part in path.split(".")[1:]:
        is_unimported = hasattr(found, "__path__") and not hasattr(found, part)
        found = importlib.import_module(f"{found.__name__}.{part}") if is_unimported else getattr(found, part)
    return found


def private(path: str) -> Any:
    """The object at this path. If this torch lacks it, a stand-in that raises once it is used."""
    try:
        return find(path)
    except (ImportError, AttributeError):
        return _Lacking(path)


class _Lacking:
    """Raises the error that `errors.missing_api` knows, when it is called, asked for an attribute or used as a type."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AttributeError(f"there is no {self._path}", name=self._path.rpartition(".")[2])

    __call__ = __getattr__ = __instancecheck__ = _refuse
