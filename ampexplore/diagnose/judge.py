"""Judges a run against its reference: by the worst output for a diagnosis, and by all together for a repair."""

import math
import statistics

import torch

from ..analysis.checks.errors import is_same_failure, names_a_dtype
from ..analysis.checks.floors import Floors
from ..model.dtypes import name_of
from ..model.finding import Trial
from ..model.graph import Failure
from ..model.repair import Errors
from ..rerun.rerun import Rerun
from ..runtime.internals import frames
from ..runtime.stats.distance import (
    Distance,
    all_finite_later,
    distance,
    is_finite,
    plain,
    relative_error,
    squares_of_each,
    total_norm,
    without_masks,
)

_NEGLIGIBLE = 0.01
# A gradient below the first share of a typical one is not judged, and one below the second as if it were that large.
_LEAST_OF_TYPICAL, _SMALL_OF_TYPICAL = 0.05, 0.25
_LEAST_ROWS = 8
_NO_FLOORS = Floors()
_FLOAT32_NOISE = 1e-5  # Of the largest gradient.


def trial_of(run: Rerun, reference: Rerun, floors: Floors = _NO_FLOORS) -> Trial:
    if error := run.exception:
        return Trial(Failure(type(error).__name__, str(error), run.phase, frames.raised_at(error)))
    trial = Trial(
        finite_outputs=all(_is_sound(tensor, reference.outputs.get(name)) for name, tensor in run.outputs.items()),
        finite_gradients=all_finite_later(run.gradients.values())(),
        dtypes={name: name_of(tensor.dtype) for name, tensor in run.outputs.items()},
    )
    shared = [name for name in reference.outputs if name in run.outputs]
    if shared and trial.finite_outputs:
        found = {
            name: _error(run.outputs[name], reference.outputs[name], floors.outputs.get(name, 0.0)) for name in shared
        }
        trial.output, trial.output_error = max(found.items(), key=lambda item: item[1])
        if _NEGLIGIBLE < trial.output_error < math.inf:
            trial.bulk_error = _bulk_error(run.outputs[trial.output], reference.outputs[trial.output])
        rows = (
            _row_error(run.outputs[name], reference.outputs[name]) for name in shared if not floors.outputs.get(name)
        )
        trial.row_error = max(filter(None, rows), default=None)
    noise = _mere_noise(reference)
    if reference.gradients and trial.finite_gradients and not reference.exception:
        distances, total = _gradient_distances(run, reference), Distance()
        for one in distances.values():
            total += one
        errors = _each_relative(distances, reference)
        errors = {name: error / max(1.0, floors.gradients.get(name, 0.0)) for name, error in errors.items()}
        trial.grad_error = total.relative
        trial.gradient_errors = {n: e for n, e in errors.items() if e > _NEGLIGIBLE and n not in noise}
        trial.typical_grad_error = statistics.median(sorted(errors.values())[:-1] or errors.values() or [0.0])
    trial.lost_changes = _lost_changes(run, reference, noise)
    return trial


def gradient_errors(run: Rerun, reference: Rerun) -> dict[str, float]:
    return _each_relative(_gradient_distances(run, reference), reference)


def _gradient_distances(run: Rerun, reference: Rerun) -> dict[str, Distance]:
    """A missing one counts as zeros."""
    mine = run.gradients
    return {n: distance(mine[n] if n in mine else torch.zeros_like(t), t) for n, t in reference.gradients.items()}


def _each_relative(distances: dict[str, Distance], reference: Rerun) -> dict[str, float]:
    """A gradient that is far below the others may be nothing but noise, as that of a key's bias is."""
    counts = {name: max(tensor.numel(), 1) for name, tensor in reference.gradients.items()}
    typical = statistics.median_high([one.reference / counts[name] for name, one in distances.items()] or [0])
    return {
        name: Distance(one.difference, max(one.reference, _SMALL_OF_TYPICAL**2 * typical * counts[name])).relative
        for name, one in distances.items()
        if one.reference >= _LEAST_OF_TYPICAL**2 * typical * counts[name]
    }


def _mere_noise(reference: Rerun) -> set[str]:
    """The gradients that may be zero but for rounding. Below the sum of a normalised output, nearly all are."""
    totals = squares_of_each(reference.gradients)
    sizes = {name: math.sqrt(totals[name] / (t.numel() or 1)) for name, t in reference.gradients.items()}
    least = _FLOAT32_NOISE * max(sizes.values(), default=0.0)
    return {name for name, size in sizes.items() if not size >= least}


def _lost_changes(run: Rerun, reference: Rerun, noise: set[str]) -> dict[str, float]:
    """By size alone: an optimizer such as Adam takes a full step in any direction that noise gives it."""
    sizes = {name: float(change.square().mean().sqrt()) for name, change in reference.changes.items()}
    sizes = {name: size for name, size in sizes.items() if math.isfinite(size) and name not in noise}
    trained = [size for name, size in sizes.items() if name in reference.gradients]
    least, lost = _LEAST_OF_TYPICAL * statistics.median(trained or [0]), {}
    for name, size in sizes.items():
        mine = float(run.changes[name].square().mean().sqrt()) if name in run.changes else 0.0
        if mine < size / 2 and (size > least or name not in reference.gradients):
            lost[name] = 1 - mine / size
    return lost


def _row_error(value: torch.Tensor, reference: torch.Tensor) -> float | None:
    """Of the worst row, if that is ten times the median. Small rows are judged against the size of a usual one."""
    if not reference.is_floating_point() or value.shape != reference.shape or reference.dim() == 0:
        return None
    difference, wanted = without_masks(plain(value), plain(reference))
    width = wanted.shape[-1] if wanted.dim() > 1 else 1
    if wanted.numel() < _LEAST_ROWS * max(width, 1):
        return None
    apart, sizes = (torch.linalg.vector_norm(t.reshape(-1, width), dim=1) for t in (difference, wanted))
    errors = (apart / sizes.clamp(min=max(float(sizes.median()), float(sizes.mean()) / 2))).nan_to_num(0, 0)
    return worst if (worst := float(errors.max())) > 10 * float(errors.median()) else None


def errors_of(run: Rerun, reference: Rerun) -> Errors:
    gradients = grad_error_of(run, reference)
    if run.exception:
        outputs = relative_error(run.outputs, reference.outputs) if run.outputs else math.inf
        return Errors(outputs, gradients, type(run.exception).__name__)
    vanished = (gradients or 0) > 0.5 and total_norm(run.gradients) < total_norm(reference.gradients) / 2
    return Errors(relative_error(run.outputs, reference.outputs), gradients, vanished=vanished)


def grad_error_of(run: Rerun, reference: Rerun) -> float | None:
    """Of all gradients together. None if there are none."""
    if not reference.gradients:
        return None
    error = relative_error(run.gradients, reference.gradients)
    return math.inf if error and run.exception else error


def fault_of(run: Rerun) -> str | None:
    """What is wrong with a run by itself, as the end of a sentence."""
    if run.exception:
        return f"raises {type(run.exception).__name__}: {run.exception}"
    readings = {name: all_finite_later([tensor]) for name, tensor in run.gradients.items()}
    bad = [name for name, tensor in run.outputs.items() if not _is_sound(tensor, None)]
    bad += [f"the gradient of {name}" for name, is_sound in readings.items() if not is_sound()]
    return f"has inf or NaN in {bad[0]}" if bad else None


def has_same_fault(mixed: Rerun, reference: Rerun) -> bool:
    """Whether a float32 run that ran wholly in float32 goes wrong as the mixed run does. Only that clears precision."""
    if reference.left_narrow or reference.leak:
        return False
    mine, theirs = trial_of(mixed, Rerun()), trial_of(reference, Rerun())
    if mine.failure and theirs.failure:
        return is_same_failure(mine.failure, theirs.failure) and not names_a_dtype(theirs.failure)
    if mine.failure or theirs.failure or mine.sound:
        return False
    return not theirs.finite_outputs if not mine.finite_outputs else not theirs.finite_gradients


def _error(value: torch.Tensor, reference: torch.Tensor, floor: float) -> float:
    if not (reference.is_floating_point() or reference.is_complex()):
        # In healthy code close choices flip, and rounded numbers are off by one.
        flipped = relative_error({"": value}, {"": reference}) - 2 / max(reference.numel(), 1)
        return max(0.0, min(flipped / 2, distance(value, reference).relative))
    found = distance(value, reference)
    return Distance(found.difference, max(found.reference, floor**2)).relative


def _bulk_error(value: torch.Tensor, reference: torch.Tensor) -> float | None:
    if not reference.is_floating_point() or reference.dim() == 0:
        return None
    difference, wanted = without_masks(plain(value), plain(reference))
    width = wanted.shape[-1] if wanted.dim() > 1 else 1
    rows = difference.reshape(-1, width).square().sum(1).sort().values
    kept = len(rows) - 1 - math.ceil(len(rows) / 20)
    return math.sqrt(rows[:kept].sum() / wanted.square().sum()) if 2 * kept > len(rows) else None


def _is_sound(tensor: torch.Tensor, reference: torch.Tensor | None) -> bool:
    """Minus infinity is how code says "masked"."""
    if is_finite(tensor):
        return True
    if tensor.numel() == 1 or not is_finite(tensor.clamp(min=0)):
        return False
    return reference is None or distance(tensor, reference).difference < math.inf
