"""Finds what a notebook calls the objects that pasted code refers to."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..model.repair import Spelling
from ..runtime.program.names import Names
from ..runtime.program.request import plain_callable
from .patch_targets import TAKEN_NAMES, unwrapped


def spellings(variables: dict[str, Any], names: Names) -> dict[str, Spelling]:
    """For each variable that the magic's expression or the running notebook has a name for."""
    ipython = sys.modules.get("IPython")
    namespace = dict(getattr(ipython and ipython.get_ipython(), "user_ns", {}))
    found = {}
    for variable, thing in variables.items():
        if thing is not None and (spelling := next(_spellings_of(thing, variable, names, namespace), None)):
            found[variable] = spelling
    return found


def _spellings_of(thing: Any, variable: str, names: Names, namespace: dict[str, Any]) -> Iterator[Spelling]:
    inner = unwrapped(thing)
    yield from (spelling for other, spelling in names.spelled if unwrapped(plain_callable(other)) is inner)
    usable = [name for name in namespace if name.isidentifier() and name[0] != "_" and name not in TAKEN_NAMES]
    usable.sort(key=lambda name: name != variable)
    yield from (Spelling(name) for name in usable if unwrapped(namespace[name]) is inner)
    for name in usable:
        if issubclass(type(root := namespace[name]), nn.Module):
            paths = (path for path, module in root.named_modules() if module is inner)
            yield from (Spelling(f"{name}.get_submodule({path!r})") for path in paths)
