"""Torch's tables of decompositions, each from an op to the function that writes it in simpler ops."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from .lookup import find

Table = dict[Any, Callable[..., Any]]

_LOWERING = "torch._inductor.lowering"


def core_table() -> Table:
    """Down to the core ATen ops. Each call makes it anew."""
    return dict(find("torch._decomp.core_aten_decompositions")().items())


def reference_table() -> Table:
    """Down to prims."""
    return find("torch._decomp.decomposition_table")


def inductor_table() -> Table:
    return find("torch._inductor.decomposition.select_decomp_table")()


def import_lowerings() -> bool:
    """Import what a few of inductor's rules take for granted, which takes a second. False if that was done before."""
    if _LOWERING in sys.modules:
        return False
    importlib.import_module(_LOWERING)
    return True
