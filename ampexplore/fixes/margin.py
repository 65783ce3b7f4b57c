"""How much room a fix leaves: whether it holds on jittered inputs, on larger ones, and as training goes on."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from ..diagnose.reruns import Reruns
from ..errors import NoRoom
from ..model.margin import FixMargin
from ..runtime.program.program import Program
from .further_steps import STEPS, FurtherSteps, optimizers_of
from .inputs import Inputs, jittered, scaled

Outcome = Literal["holds", "fails", "fails in float32 too"]
Check = Callable[[Program], Outcome]

_SEEDS = (1, 2)
_FACTORS = (4.0, 2.0)


def margin_of(reruns: Reruns, check: Check) -> FixMargin:
    """Of a patch that is in place."""
    margin = margin_of_inputs(reruns.program, check)
    has_updated = any(node.call.phase == "optimizer" for node in reruns.recording.stages["eager"].nodes)
    is_training = reruns.program.is_taped and reruns.program.settings.mode == "train"
    # The optimizer's state is copied, which needs room.
    if is_training and not has_updated and not reruns.program.room.stores_on_host:
        _train_on(reruns, margin)
    return margin


def _train_on(reruns: Reruns, margin: FixMargin) -> None:
    if optimizers := optimizers_of(reruns.program):
        steps = FurtherSteps(reruns.program, optimizers)
        with suppress(NoRoom):
            run = reruns.run("training on with the patch", program=steps.program)
            if steps.held or not run.exception:  # Else it is the copy of the optimizer that cannot step.
                margin.steps_held, margin.steps_tried = steps.held, STEPS


def margin_of_inputs(program: Program, check: Check) -> FixMargin:
    """`check` runs a program with the fix in place. Jitter that breaks float32 too shows nothing against it."""
    inputs, margin = Inputs(program), FixMargin()
    for seed in _SEEDS:
        outcome = check(inputs.under(jittered(seed)))
        if not inputs.varied:
            return margin
        if outcome != "fails in float32 too":
            margin.bears_jitter = outcome == "holds"
        if outcome == "fails":
            break
    margin.varied = sorted(inputs.varied, reverse=True)
    for factor in _FACTORS:
        outcome = check(inputs.under(scaled(factor)))
        if outcome == "holds":
            margin.factor = factor
            break
        margin.fails_at, margin.float32_fails = factor, outcome != "fails"
    return margin
