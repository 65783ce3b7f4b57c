"""Adds to the sketches of a run what it has ended with: its outputs, and the gradients of its weights and inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch

from ..analysis.masks import Masks
from ..diagnose.results import failure_of
from ..model.accuracy import CallSite
from ..model.dtypes import name_of
from ..model.sketches import Sketch, SketchedRun
from ..rerun.rerun import Rerun
from ..runtime.internals.dispatcher import unobserved
from ..runtime.stats.distance import plain
from ..runtime.stats.projection import project, project_later
from .whole import Whole

_NOTHING_SPECIAL = "finite"  # The pattern of an output that has no mask, inf or NaN.


def add_results(run: SketchedRun, result: Rerun, masks: Masks, makers: Mapping[str, tuple[int, ...]]) -> None:
    """Add a rerun's outputs as values, and its gradients to those that came from outside."""
    with unobserved():
        trained = [value for value in run.values if value.is_leaf and value.name in result.gradients]
        gradients = [project_later(as_matrix(result.gradients[v.name], v), edge=None) for v in trained]
        for value, gradient in zip(trained, gradients, strict=True):
            value.gradient = gradient().rows
        last = (len(run.values) - 1,) if run.values else ()  # For an output that came through Python.
        for name, tensor in result.outputs.items():
            operands = makers.get(name) or last
            site = run.values[operands[0]].site if operands else CallSite("", "return", None, None)
            sketch = Sketch(site, name_of(tensor.dtype), shape_of(tensor), operands, "output", name, moves=True)
            _fill_in_output(sketch, Whole(tensor, masks.edge_of_output(name)))
            run.values.append(sketch)
    run.failure = failure_of(result)
    run.leak = result.leak or next(iter(result.left_narrow), None)


def _fill_in_output(sketch: Sketch, whole: Whole) -> None:
    """One NaN must not hide the rest of its row, so it counts as zero, and the pattern keeps its place."""
    sketch.whole, sketch.pattern = whole, _NOTHING_SPECIAL
    sketch.rows, masks, _ = project(whole.tensor, exactly=True, edge=whole.edge)
    is_broken = not np.isfinite(sketch.rows).all()
    if masks or is_broken:
        sketch.pattern = whole.pattern()
    if is_broken and not whole.tensor.is_complex():
        sketch.rows = project(plain(whole.tensor).nan_to_num(0, 0, 0), exactly=True, edge=whole.edge).rows


def mark_overflows(run: SketchedRun, float32: SketchedRun) -> None:
    """Minus infinity is a mask only as far as the float32 run has masks in the same value."""
    for value, wide in zip(run.values, run.counterparts(float32), strict=True):
        if wide and (value.minus_infs > wide.masks or value.pattern != wide.pattern):
            value.rows.fill(math.inf)  # In place, since the calls that give the tensor back as it is share them.


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.is_nested or hasattr(tensor, "to_local"):
        with unobserved():
            return tuple(plain(tensor).shape)
    return tuple(tensor.shape)


def as_matrix(tensor: torch.Tensor, sketch: Sketch) -> torch.Tensor:
    return tensor.detach().flatten(1) if sketch.role == "parameter" and tensor.dim() > 2 else tensor
