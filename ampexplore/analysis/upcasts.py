"""Marks the steps inside an op that change precision."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..model.decomposition import HIDDEN_UPCAST, ROUNDED, Step
from ..model.dtypes import bits, family, is_float


def width(dtypes: tuple[str, ...]) -> int:
    """The bits of the widest floating-point format among these; 0 if there is none."""
    return max((bits(family(dtype)) for dtype in dtypes if is_float(dtype)), default=0)


def mark(step: Step, takes: tuple[str, ...], returns: tuple[str, ...]) -> str:
    """An upcast is hidden if the op around it, which `takes` and `returns` these, gives no sign of it."""
    sources = step.in_dtypes[-1:] if step.kind == "cast" else step.in_dtypes
    floats = [dtype for dtype in step.out_dtypes if is_float(dtype)]
    before, after = width(sources), width(tuple(floats[:1]))
    if not before or not after or before == after or step.kind == "view":
        return ""
    if after < before:
        return ROUNDED
    # Norms return their statistics in float32, so only the first result tells.
    shown = width(returns[:1]) or width(takes)
    if after > shown:
        return HIDDEN_UPCAST
    return "promotion" if width(takes) >= after else "widened"


def marked(steps: list[Step], outer: Step) -> Iterator[Step]:
    for step in steps:
        yield step if outer.kind == "cast" else replace(step, mark=mark(step, outer.in_dtypes, outer.out_dtypes))
