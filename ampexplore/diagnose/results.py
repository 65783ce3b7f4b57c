"""Lists the results of a step, and measures how far each is from its twin in another run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..analysis.masks import NO_MASK, Masks
from ..model import thresholds
from ..model.deviation import Mismatch, ResultKind
from ..model.dtypes import name_of
from ..model.finding import Trial
from ..model.graph import Failure
from ..rerun.rerun import Rerun
from ..runtime.internals import frames
from ..runtime.memory import host
from ..runtime.stats.distance import (
    Distance,
    all_finite_later,
    distance,
    mismatches,
    plain,
    squares,
    without_masks,
)
from ..runtime.stats.ranges import has_plain_values
from ..runtime.stats.sample import spread_sample

Key = tuple[ResultKind, str]


class Measured(NamedTuple):
    """The `error` of one result of so many `elements`.

    - `is_zero`: all of the reference is zero, so the error is relative to nothing.
    - `stored_rounding`: the error that one rounding of a stored tensor makes in its change.
    """

    error: float
    elements: int
    mismatch: Mismatch = ""
    is_zero: bool = False
    stored_rounding: float = 0.0


def measure_results(run: Rerun, reference: Rerun, masks: Masks) -> dict[Key, Measured]:
    """Measure how far each result of the reference is from its twin in `run`.

    The results are the outputs and the worst row of each, the gradients one by one and together, and the changes of
    stored tensors. A run that raised has at most its outputs.
    """
    found: dict[Key, Measured] = {}
    if run.exception and not run.outputs:
        return found
    for name, wanted in reference.outputs.items():
        edge = masks.edge_of_output(name)
        output = run.outputs.get(name)
        found["output", name] = _of_output(output, wanted, edge)
        if output is not None and not found["output", name].mismatch and (row := _of_worst_row(output, wanted, edge)):
            found["row", name] = row
    if not (run.exception or reference.exception):
        found.update(_of_gradients(run, reference))
        found.update(_of_changes(run, reference))
    return found


def failure_of(run: Rerun) -> Failure | None:
    error = run.exception
    return Failure(type(error).__name__, str(error), run.phase, frames.raised_at(error)) if error else None


def ending_of(run: Rerun) -> Trial:
    """What can be said of a run with nothing to compare it with."""
    return Trial(
        failure_of(run),
        finite_outputs=not run.spoilt_outputs(),
        finite_gradients=all_finite_later(run.gradients.values())(),
        dtypes={name: name_of(tensor.dtype) for name, tensor in run.outputs.items()},
    )


def fault_of(run: Rerun) -> str | None:
    """What is wrong with a run by itself, as the end of a sentence."""
    if run.exception:
        return f"raises {type(run.exception).__name__}: {run.exception}"
    readings = {name: all_finite_later([tensor]) for name, tensor in run.gradients.items()}
    bad = run.spoilt_outputs()
    bad += [f"the gradient of {name}" for name, is_sound in readings.items() if not is_sound()]
    return f"has inf or NaN in {bad[0]}" if bad else None


def _of_output(output: torch.Tensor | None, wanted: torch.Tensor, edge: float) -> Measured:
    if output is None:
        return Measured(math.inf, wanted.numel(), "missing")
    if plain(output).shape != plain(wanted).shape:
        return Measured(math.inf, wanted.numel(), "shape")
    if wanted.is_floating_point() or wanted.is_complex():
        return _from(distance(output, wanted, edge), wanted.numel())
    # Integers may be choices, of which the share that changes counts, or rounded numbers, which may be off by one.
    changed = mismatches(output, wanted) / max(wanted.numel(), 1)
    if not changed:
        return Measured(0.0, wanted.numel())
    exact = plain(wanted).float()
    apart = Distance(distance(output, wanted).difference, squares(exact - exact.mean()))  # Ids may share an offset.
    return Measured(min(changed, apart.relative), wanted.numel())


def _of_worst_row(output: torch.Tensor, wanted: torch.Tensor, edge: float) -> Measured | None:
    """Measure the row that is furthest off, since one ruined row among many hardly shows in the whole.

    Small rows are measured by the size of a usual one.
    """
    if not wanted.is_floating_point() or wanted.dim() == 0 or wanted.is_nested:
        return None
    width = wanted.shape[-1] if wanted.dim() > 1 else 1
    if plain(wanted).numel() < thresholds.LEAST_ROWS * max(width, 1):
        return None
    difference, exact = without_masks(plain(output), plain(wanted), edge)
    apart, sizes = (torch.linalg.vector_norm(tensor.reshape(-1, width), dim=1) for tensor in (difference, exact))
    usual = torch.maximum(sizes.median(), sizes.mean() / 2)
    return Measured(float((apart / sizes.maximum(usual)).nan_to_num(0, 0).max()), width)


def _of_gradients(run: Rerun, reference: Rerun) -> Iterator[tuple[Key, Measured]]:
    """Measure each gradient, and then all of them together. A missing one counts as zeros."""
    distances, total = {}, Distance()
    for name, wanted in reference.gradients.items():
        gradient = run.gradients[name] if name in run.gradients else torch.zeros_like(wanted)
        distances[name] = distance(gradient, wanted)
    for name, apart in distances.items():
        yield ("gradient", name), _from(apart, reference.gradients[name].numel())
        total += apart
    if distances:
        yield ("gradients", ""), _from(total, sum(tensor.numel() for tensor in reference.gradients.values()))


def _of_changes(run: Rerun, reference: Rerun) -> Iterator[tuple[Key, Measured]]:
    unsure = _unsure_elements(run, reference)
    for name, wanted in reference.changes.items():
        change = run.changes.get(name) or wanted.left_out()
        if change.shape != wanted.shape:
            yield ("change", name), Measured(math.inf, wanted.shape.numel(), "shape")
            continue
        step, exact = change.step, wanted.step
        if (left_out := unsure.get((wanted.weight, wanted.shape))) is not None:
            is_kept = ~(left_out & step.isfinite())
            step, exact = step[is_kept], exact[is_kept]
        apart = distance(step, exact, NO_MASK if wanted.start is None else -thresholds.LEAST_MASK)
        found = _from(apart, int(exact.count_nonzero()))
        rounding = change.rounding / math.sqrt(apart.reference) if apart.reference else 0.0
        yield ("change", name), found._replace(stored_rounding=rounding)


def _unsure_elements(run: Rerun, reference: Rerun) -> dict[tuple[str, torch.Size], torch.Tensor]:
    """For each trained weight, which of its sampled elements have gradients that are mostly rounding."""
    samples = {}
    for name in {change.weight for change in reference.changes.values()}:
        pair = [one.gradients[name] for one in (run, reference) if name in one.gradients]
        if len(pair) == 2 and pair[0].shape == pair[1].shape and all(map(has_plain_values, pair)):
            samples[name, pair[0].shape] = [host.sent(spread_sample(gradient)) for gradient in pair]
    host.wait_for_copies()
    return {
        key: (gradient - exact).abs() > thresholds.UNSURE_GRADIENT * exact.abs()
        for key, (gradient, exact) in samples.items()
    }


def _from(apart: Distance, elements: int) -> Measured:
    mismatch: Mismatch = "nonfinite" if apart.difference == math.inf else ""
    return Measured(apart.relative, elements, mismatch, is_zero=not apart.reference)
