"""Compiles the op apart from the user's caches. Dynamo is slow to import, so only this file needs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..model.accuracy import CallSite
from ..recorder.compiled.real_backend import RealBackend
from ..runtime.internals.dynamo_isolation import compiling_apart
from ..runtime.program.program import Program
from .conditions import OWN_BACKEND


@contextmanager
def compiled(program: Program, backend: str, fullgraph: bool) -> Iterator[Callable[..., Any]]:
    if backend == OWN_BACKEND:
        with RealBackend(program, None, lambda: CallSite("", "", None, None)).installed() as as_given:
            yield as_given.fn
        return
    with compiling_apart(), torch.compiler.set_stance("default"):
        yield torch.compile(_calling(program.fn), backend=backend, fullgraph=fullgraph, dynamic=False)


def _calling(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo needs a Python frame to begin in, which an operator or `Function.apply` does not give it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return call
