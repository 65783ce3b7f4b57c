"""How much room a fix leaves: whether it holds on jittered inputs, and on larger ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from ..model.margin import FixMargin
from ..runtime.program.program import Program
from .inputs import Inputs, jittered, scaled

Outcome = Literal["holds", "fails", "fails in float32 too"]
Check = Callable[[Program], Outcome]

_SEEDS = (1, 2)
_FACTORS = (4.0, 2.0)


def margin_of(program: Program, check: Check) -> FixMargin:
    """`check` runs a program with the fix in place. Jitter that breaks float32 too shows nothing against it."""
    inputs, margin = Inputs(program), FixMargin()
    for seed in _SEEDS:
        outcome = check(inputs.under(jittered(seed)))
        if inputs.varied is None:
            return margin
        if outcome != "fails in float32 too":
            margin.bears_jitter = outcome == "holds"
        if outcome == "fails":
            break
    margin.varied = inputs.varied
    for factor in _FACTORS:
        outcome = check(inputs.under(scaled(factor)))
        if outcome == "holds":
            margin.factor = factor
            break
        margin.fails_at, margin.float32_fails = factor, outcome != "fails"
    return margin
