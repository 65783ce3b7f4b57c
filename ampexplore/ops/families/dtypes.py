"""Other dtypes, autocast, and half-precision activations with float32 weights."""

from __future__ import annotations

from dataclasses import replace

from ...analysis.words import listing
from ...model.dtypes import HALVES
from ..conditions import Condition, Family
from ..survey import OpSurvey


def try_dtypes(survey: OpSurvey) -> None:
    """Also notes which the op takes."""
    own = survey.example.dtype
    survey.accepted[own] = survey.first
    if own is None:
        return
    for dtype in ("float32", *HALVES):
        if dtype != own:
            attempt = survey.attempt(survey.as_given.cast(dtype).variant(Family.DTYPE, dtype, f"In {dtype}"))
            if attempt.is_judged:
                survey.accepted[dtype] = attempt
    if survey.first.is_interpreted and len(survey.accepted) > 1:
        survey.accepted.pop("bfloat16", None)  # Triton's interpreter computes on its bits as if they were integers.


def try_autocast(survey: OpSurvey) -> None:
    if survey.example.dtype is None:
        return
    in_float32 = survey.as_given.cast("float32", survey.example.floats)
    for dtype in HALVES:
        name = f"{dtype} autocast"
        phrase = f"Under {name}, with float32 operands"
        survey.attempt(in_float32.variant(Family.AUTOCAST, name, phrase, autocast=dtype))
    if mixed := _with_half_activations(survey):
        name = f"{mixed.dtype} autocast, {mixed.dtype} activations"
        phrase = f"Under {mixed.dtype} autocast, with {mixed.phrase}"
        survey.attempt(mixed.variant(Family.AUTOCAST, name, phrase, autocast=mixed.dtype))


def try_mixed_dtypes(survey: OpSurvey) -> None:
    mixed = _with_half_activations(survey)
    if mixed and len(survey.example.floats) > 1:
        survey.attempt(mixed.variant(Family.MIXED, f"{mixed.dtype} with float32 weights", f"With {mixed.phrase}"))


def _with_half_activations(survey: OpSurvey) -> Condition | None:
    """The operands as autocast hands them over. The condition's `phrase` lists their dtypes."""
    example, dtype = survey.example, survey.half.dtype
    activations = example.activations
    if dtype not in HALVES or not activations:
        return None
    weights = [operand for operand in example.floats if operand not in activations]
    # If all floats look alike, any may be a weight, or none.
    is_guess = not weights and len(activations) > 1
    if is_guess:
        activations, weights = activations[:1], activations[1:]
    phrase = f"{listing([operand.path for operand in activations])} in {dtype}"
    if weights:
        phrase += f" and {listing([operand.path for operand in weights])} in float32"
    mixed = survey.as_given.cast("float32", weights).cast(dtype, activations)
    return replace(mixed, phrase=phrase, is_far_fetched=is_guess)
