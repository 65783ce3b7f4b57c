"""Large, tiny, shifted and zero values."""

from __future__ import annotations

import math
from dataclasses import replace

from ...analysis.words import figure, listing
from ...model.dtypes import HALVES
from ...runtime.stats.distance import extreme
from ..conditions import Condition, Family
from ..example import Operand
from ..judging import size_of
from ..survey import OpSurvey

# The square of the second is beyond float16, and so are a few of the third added up.
_MODERATE, _LARGE, _VERY_LARGE = 40, 400, 10_000
_TINY = 1e-4  # Its square is below float16's least number, and below any usual epsilon.
_FIRST_ZEROED = "torch.cat([torch.zeros_like({0}[:1]), {0}[1:]])"


def try_ranges(survey: OpSurvey) -> None:
    free = survey.structure.scalable(survey.example.varying)
    activations = [operand for operand in free if operand in survey.example.activations] or free[:1]
    if not activations:
        return
    if scalable := [operand for operand in activations if 0 < extreme(operand.tensor) < math.inf]:
        _try_large(survey, scalable)
        _try_tiny_and_shifted(survey, scalable)
    else:
        survey.left_out.append(f"Other magnitudes of {_names(activations)}, which is all zeros or holds inf or NaN.")
    # Padding leaves rows of zeros, and some weights start at zero.
    _try_zeros(survey, "a row of zeros", activations)
    _try_zeros(survey, "a weight of zero", [operand for operand in free if operand not in activations])


def _try_large(survey: OpSurvey, operands: list[Operand]) -> None:
    """In float16, which has the least range. Where the reference overflows too, a lesser size or float32 shows more."""
    peak = max(extreme(operand.tensor) for operand in operands)

    def up_to(base: Condition, largest: int, is_positive: bool = False) -> Condition:
        name, template = f"values up to {largest:,}", f"{{0}} * {largest / peak:.3g}"
        if is_positive:
            name, template = f"positive {name}", f"{{0}}.abs() * {largest / peak:.3g}"
        return replace(
            _changed(base, operands, template, name, f"With {name} in {_names(operands)}"), is_scaled_up=True
        )

    def is_wholly_judged(condition: Condition) -> bool:
        attempt = survey.attempt(condition)
        return attempt.is_judged and not attempt.with_outcome("skipped")

    narrow = survey.in_first_of("float16")
    if not is_wholly_judged(up_to(narrow, _LARGE)):
        survey.attempt(up_to(narrow, _MODERATE))
    # Only a reference can show that an overflow at this size could have been avoided.
    if survey.subject.reference and not is_wholly_judged(up_to(narrow, _VERY_LARGE, is_positive=True)):
        survey.first_of([up_to(survey.sharp, _VERY_LARGE, is_positive=True), up_to(survey.sharp, _LARGE)])


def _try_tiny_and_shifted(survey: OpSurvey, operands: list[Operand]) -> None:
    names, size = _names(operands), size_of(operands[0].tensor)
    template, phrase = f"{{0}} * {_TINY / size:.1g}", f"With values of about {_TINY:g} in {names}"
    survey.attempt(_changed(survey.in_first_of("float16"), operands, template, "tiny values", phrase))

    # So far that a variance from the mean of squares is lost, but the values themselves are not.
    times = 30 if survey.sharp.dtype in HALVES else 1000
    shift = float(f"{times * size:.1g}")
    # Downward, since large positive values have been tried, unless the op may take no others.
    if all(operand.tensor.min() < 0 for operand in operands):
        shift = -shift
    name, phrase = f"shifted by {figure(shift)}", f"With {figure(shift)} added to {names}"
    survey.attempt(_changed(survey.sharp, operands, f"{{0}} + {shift}", name, phrase))


def _try_zeros(survey: OpSurvey, name: str, operands: list[Operand]) -> None:
    if operands := [operand for operand in operands if operand.tensor.dim()]:
        phrase = f"With zeros in {listing([f'{operand.path}[0]' for operand in operands])}"
        survey.attempt(_changed(survey.usual, operands, _FIRST_ZEROED, name, phrase))


def _changed(base: Condition, operands: list[Operand], template: str, name: str, phrase: str) -> Condition:
    return (
        base.then(operands, template).variant(Family.RANGE, name, phrase, has_extreme_values=True).labelled_with_dtype()
    )


def _names(operands: list[Operand]) -> str:
    return listing([operand.path for operand in operands])
