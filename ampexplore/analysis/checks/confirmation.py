"""Says what a run with a fix has shown, and no more than was compared."""

from __future__ import annotations

from ...model.dtypes import is_float
from ...model.finding import SourcePatch, Trial
from ...model.thresholds import THRESHOLDS
from ..words import listing, percent
from . import flaws, margins

_LEAST_FALL = 0.01


def of_change(change: str, before: Trial, after: Trial, dtype: str) -> str:
    """For a change that has cured the run."""
    if before.failure:
        return f"With {change}, the code runs through."
    if not before.sound:
        compared = {"outputs": _has_floats(after), "gradients": after.grad_error is not None}
        finite = [what for what, was_compared in compared.items() if was_compared]
        return f"With {change}, {f'all {listing(finite)} are finite' if finite else 'the code runs through'}."
    if (
        flaws.of(before, dtype)
        and (before.output_error or 0) < THRESHOLDS[dtype].harmless > (before.grad_error or 0) / 5
    ):
        if before.lost_changes:
            return f"With {change}, the weights and buffers change as they do in float32."
        if off := flaws.off_gradients(before, dtype):
            name = max(off, key=off.__getitem__)
            left = percent(after.gradient_errors[name]) if name in after.gradient_errors else "under 1%"
            return f"With {change}, the error of the gradient of {name} falls from {percent(off[name])} to {left}."
        return f"With {change}, no row of the output is far from float32's."
    in_outputs = (after.output_error or 0) * 3 < (before.output_error or 0) > THRESHOLDS[dtype].harmless
    old, new = (run.output_error if in_outputs else run.grad_error for run in (before, after))
    what = "gradients" if not in_outputs else "output" if _has_floats(after) else "integer output"
    return f"With {change}, the error of the {what} falls from {percent(old or 0)} to {percent(new or 0)}."


def of_patch(patch: SourcePatch, before: Trial) -> str:
    after = patch.trial
    if before.failure:
        gone = "the code runs through"
    elif not before.finite_outputs:
        gone = "the outputs are finite"
    elif not before.finite_gradients and after.grad_error is not None:
        gone = "the gradients are finite"
    else:
        gone = "the finding is gone"
    distances = []
    if after.output_error is not None and _has_floats(after):
        distances.append(_distance("output", before.output_error, after.output_error))
    if after.grad_error is not None:
        distances.append(_distance("gradients", before.grad_error, after.grad_error))
    said = [f"With this patch, {gone}."]
    if distances:
        said.append(f"The distance from float32 is {listing(distances)}.")
    if _has_floats(after) and after.bulk_error is not None and after.bulk_error < (after.output_error or 0) / 2:
        said.append(f"Without its few worst rows, that of the output is {percent(after.bulk_error)}.")
    if after.dtypes and not _has_floats(after):
        said.append("The outputs are integers, so only those were compared with float32's.")
    if not after.finite_gradients:
        said.append("The gradients overflow, as they can under a loss scale, and were not compared.")
    said += margins.described(patch.margin)
    if patch.folder:
        said.append(f"Apply it in {patch.folder}.")
    return " ".join(said)


def _distance(what: str, old: float | None, new: float) -> str:
    said = f"{percent(new)} in the {what}"
    return f"{said} (down from {percent(old)})" if old and old > max(3 * new, _LEAST_FALL) else said


def _has_floats(run: Trial) -> bool:
    return any(is_float(dtype) or dtype.startswith("complex") for dtype in run.dtypes.values())
