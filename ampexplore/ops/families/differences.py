"""Holds the op's gradients to finite differences of its own forward, for when no reference has gradients."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from ...analysis.words import figure, percent
from ...model import thresholds
from ...model.deviation import Deviation
from ...model.dtypes import name_of
from ...model.op_check import Cell
from ...runtime.stats.distance import is_finite, plain
from ..attempts import OpAttempt, OpResult, WrongResult, gradients_under
from ..conditions import Condition, Family
from ..example import Tensors
from ..judging import size_of
from ..subject import Subject
from ..survey import OpSurvey
from .resizing import Resizer

# As shares of the operand's size. A short step drowns in rounding, and a long one crosses kinks and curves.
_STEPS = (2.0**-9, 2.0**-6, 2.0**-12, 2.0**-16)
# That of the gradient itself shows a slightly wrong factor, and a random one shows missing terms.
_DIRECTIONS = ("got.sgn()", "torch.randn(got.shape, generator=torch.Generator().manual_seed(99)).to(got)")
_POLE = 1000
_LONGER, _MOST_ELEMENTS = 131, 1 << 16  # Each slope takes five calls.


class Slope(NamedTuple):
    """Along one direction: what backward `claims`, what was `measured`, and how `unsure` that is.

    `scale` is the size that such a slope has, where this one is small by chance. `length` is that of the step.
    """

    claims: float
    measured: float
    unsure: float
    scale: float
    length: float

    @property
    def error(self) -> float:
        return abs(self.claims - self.measured) / self._size

    @property
    def allowed(self) -> float:
        least = thresholds.THRESHOLDS["float32"].tolerance
        return max(least, thresholds.TIMES_JITTER * self.unsure / self._size)

    @property
    def _size(self) -> float:
        return max(abs(self.measured), self.scale, math.ulp(0))


def try_differences(survey: OpSurvey) -> None:
    """On the example, on larger values, and with a longer first dimension."""
    subject, sharp = survey.subject, survey.sharp
    phrase = "By finite differences of its own forward"
    plain = sharp.variant(Family.DERIVATIVE, "finite differences", phrase)
    survey.keep(_attempt(subject, plain))
    scaled = survey.structure.scalable(survey.example.activations)
    larger = plain.variant(Family.DERIVATIVE, "finite differences, larger values", f"{phrase}, on larger values")
    further = [larger.then(scaled, "{0} * 8")] if scaled else []
    resizer = Resizer(survey.example, survey.structure)
    if resizer.groups and resizer.groups[0] < _LONGER:
        sizes = {resizer.groups[0]: _LONGER}
        if resizer.elements(sizes) <= _MOST_ELEMENTS:
            longer = next(resizer.conditions(sharp, sizes))
            # Values that were drawn twice would tie, where a maximum has no derivative.
            longer = longer.then(scaled, "{0} * (1 - torch.rand({0}.shape, generator=g) / 8).to({0})")
            name, shapes = f"finite differences, {longer.name}", longer.phrase.removeprefix("With ")
            further.append(longer.variant(Family.DERIVATIVE, name, f"{phrase}, with {shapes}"))
    for condition in further:
        attempt = _attempt(subject, condition)
        # Among more or larger values, one may lie so near a pole that no step is short enough.
        if attempt.is_judged and not any(_is_near_pole(subject, condition, wrong) for wrong in attempt.wrong):
            survey.keep(attempt)


def _is_near_pole(subject: Subject, condition: Condition, wrong: WrongResult) -> bool:
    """Whether a few elements make up nearly all of a gradient."""
    gradient = wrong.result.of(subject.call_op(condition, condition.tensors(subject.seed)))
    return gradient is not None and bool(gradient.abs().max() > _POLE * gradient.abs().median() > 0)


def _attempt(subject: Subject, condition: Condition) -> OpAttempt:
    """One cell for each gradient. Every call starts from the same random state, so dropout keeps its mask."""
    found, tensors = OpAttempt(condition), condition.tensors(subject.seed)
    called = subject.call_op(condition, tensors)
    for result in gradients_under(condition):
        gradient = result.of(called)
        operand = condition.example.operands[result.source]
        cell = Cell(condition.name, result.name, name_of(tensors[result.source].dtype), "skipped")
        if gradient is None or not (operand.can_vary and is_finite(gradient)):
            found.cells.append(replace(cell, detail="It has no dense, finite gradient to compare."))
            continue
        by_direction = {}
        for code in _DIRECTIONS if gradient.any() else _DIRECTIONS[1:]:
            direction = eval(code, {"torch": torch, "got": gradient})
            by_direction[code] = _best_slope(subject, condition, tensors, result, gradient, direction)
        slopes = list(by_direction.values())
        code, worst = max(by_direction.items(), key=lambda item: item[1].error / item[1].allowed)
        cell = replace(cell, error=worst.error, allowed=worst.allowed)
        if worst.error > worst.allowed:
            how = (
                f"gives a slope of {figure(worst.claims)} along a direction in which the outputs change by "
                f"{figure(worst.measured)}, which is {percent(worst.error)} off"
            )
            tolerance = thresholds.THRESHOLDS["float32"].grad_tolerance
            deviation = Deviation("gradient", result.name, worst.error, worst.allowed, tolerance)
            found.wrong.append(WrongResult(result, deviation, how, step=f"{worst.length:.3g} * {code}"))
            found.cells.append(replace(cell, outcome="wrong", detail=f"It {how}."))
        elif min(slope.allowed for slope in slopes) < thresholds.RUINED_OUTPUT:
            found.cells.append(replace(cell, outcome="right"))
        else:
            found.cells.append(replace(cell, detail="The outputs are too coarse or too uneven for finite differences."))
    return found


def _best_slope(
    subject: Subject,
    condition: Condition,
    tensors: Tensors,
    result: OpResult,
    gradient: torch.Tensor,
    direction: torch.Tensor,
) -> Slope:
    """The first that agrees and is sure, or else the surest. A gradient is wrong only if no other step refutes that."""
    slopes = []
    for step in _STEPS:
        slope = _slope(subject, condition, tensors, result.source, gradient, direction, step)
        if slope.error <= slope.allowed < thresholds.THRESHOLDS["float32"].grad_tolerance / 3:
            return slope
        slopes.append(slope)
    surest = min(slopes, key=lambda slope: slope.allowed)
    for slope in slopes:
        can_tell = abs(slope.measured - surest.measured) > thresholds.TIMES_JITTER * slope.unsure
        if can_tell and slope.error <= slope.allowed:
            return slope
    return surest


def _slope(
    subject: Subject,
    condition: Condition,
    tensors: Tensors,
    name: str,
    gradient: torch.Tensor,
    direction: torch.Tensor,
    step: float,
) -> Slope:
    """Central differences with a step and with twice that. Their gap shows how far they can be trusted.

    So does their bend. That of a smooth function grows with the step, and what is left of it comes from a kink.
    """
    start, gradient, direction = tensors[name], _exact(gradient), _exact(direction)
    length = step * (size_of(start) or 1.0)
    slopes, claims, bends = [], [], []
    middle, noise = _loss(subject, condition, tensors)
    for distance in (length, 2 * length):
        ends = [(_exact(start) + sign * distance * direction).to(start) for sign in (1, -1)]
        (ahead, _), (behind, _) = (_loss(subject, condition, tensors | {name: end}) for end in ends)
        slopes.append((ahead - behind) / (2 * distance))
        bends.append((ahead + behind - 2 * middle) / (2 * distance))
        # The operand is rounded to its dtype, so the step that was taken counts, and not the one that was meant.
        claims.append(float((gradient.conj() * (_exact(ends[0]) - _exact(ends[1]))).sum().real) / (2 * distance))
    unsure = abs((slopes[0] - claims[0]) - (slopes[1] - claims[1])) + abs(bends[0] - bends[1] / 2) + noise / length
    if not any((*slopes, *claims)):  # A flat function, with a gradient of zero.
        return Slope(0.0, 0.0, 0.0, 1.0, length)
    if not math.isfinite(unsure):
        return Slope(claims[0], claims[0], math.inf, 1.0, length)
    return Slope(claims[0], slopes[0], unsure, max(float(gradient.norm()), noise / length), length)


def _exact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _loss(subject: Subject, condition: Condition, tensors: Tensors) -> tuple[float, float]:
    """The sum whose gradient backward gave, and how much the rounding of the outputs may change it."""
    # With gradients on, since an op may take another path without, but with none coming in.
    called = subject.call_unpoisoned(condition, tensors, lambda name, output: None)
    incoming = subject.incoming(condition)
    total, squares = 0.0, 0.0
    for name, output in called.outputs.items():
        if (gradient := incoming(name, output)) is not None:
            terms = (plain(output).cpu().double() * plain(gradient).cpu().double()).nan_to_num(math.nan, 0, 0)
            total += float(terms.sum())
            # Most ops that are given float64 still compute in float32.
            squares += float(terms.square().sum()) * max(torch.finfo(output.dtype).eps, 2.0**-23) ** 2
    return (math.nan if called.error else total), math.sqrt(squares)
