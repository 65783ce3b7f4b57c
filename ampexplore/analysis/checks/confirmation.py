"""Says what a run with a fix has shown, and no more than was compared."""

from __future__ import annotations

from ...model.dtypes import is_float
from ...model.finding import Cure, SourcePatch, Trial
from .. import verdict
from ..words import listing, percent
from . import margins, settings


def of_change(change: str, before: Trial, after: Trial) -> str:
    """For a change that has helped."""
    if before.failure:
        return f"With {change}, the code runs through."
    if not before.sound or before.worst is None:
        compared = {"outputs": _has_floats(after), "gradients": after.grad_error is not None}
        finite = [what for what, was_compared in compared.items() if was_compared]
        return f"With {change}, {f'all {listing(finite)} are finite' if finite else 'the code runs through'}."
    result = verdict.most_telling(before, after)
    twin = after.deviation_like(result)
    left = percent(twin.error if twin else 0.0)
    if result.mismatch:
        return f"With {change}, the error of {verdict.named(result)} falls to {left}."
    return f"With {change}, the error of {verdict.named(result)} falls from {percent(result.error)} to {left}."


def of_patch(patch: SourcePatch, before: Trial) -> str:
    said = [*_of_fix("this patch", before, patch.trial), *margins.described(patch.margin)]
    if patch.folder:
        said.append(f"Apply it in {patch.folder}.")
    return " ".join(said)


def of_cure(cure: Cure, before: Trial) -> str:
    mended = "the results agree with float32's" if before.off else "the stored tensors change as they do in float32"
    said = _of_fix(settings.change(cure.setting), before, cure.trial, mended)
    return " ".join([*said, *margins.described(cure.margin)])


def _of_fix(change: str, before: Trial, after: Trial, gone: str = "the finding is gone") -> list[str]:
    if before.failure:
        gone = "the code runs through"
    elif not before.finite_outputs:
        gone = "the outputs are finite"
    elif not before.finite_gradients and after.grad_error is not None:
        gone = "the gradients are finite"
    distances = []
    if after.output_error is not None and _has_floats(after):
        distances.append(_distance("output", before.output_error, after.output_error))
    if after.grad_error is not None:
        distances.append(_distance("gradients", before.grad_error, after.grad_error))
    said = [f"With {change}, {gone}."]
    if distances:
        said.append(f"The distance from float32 is {listing(distances)}.")
    if after.dtypes and not _has_floats(after):
        said.append("The outputs are integers, so only those were compared with float32's.")
    if not after.finite_gradients:
        said.append("The gradients overflow, as they can under a loss scale, and were not compared.")
    return said


def _distance(what: str, old: float | None, new: float) -> str:
    said = f"{percent(new)} in the {what}"
    return f"{said} (down from {percent(old)})" if old and old > 3 * new else said


def _has_floats(run: Trial) -> bool:
    return any(is_float(dtype) or dtype.startswith("complex") for dtype in run.dtypes.values())
