"""Says how much room a fix leaves."""

from __future__ import annotations

from ...model.margin import FixMargin
from ..words import count


def described(margin: FixMargin | None) -> list[str]:
    """Sentences. There are none for a fix of a fault that does not depend on values."""
    if margin is None:
        return []
    return _of_inputs(margin) + _of_steps(margin)


def _of_steps(margin: FixMargin) -> list[str]:
    if not margin.steps_tried:
        return []
    if margin.steps_held == margin.steps_tried:
        return [f"Trained on for {margin.steps_tried} more steps on this batch, the code stays finite."]
    return [f"It may not last: trained on this batch, the code fails after {count(margin.steps_held + 1, 'update')}."]


def _of_inputs(margin: FixMargin) -> list[str]:
    what = " and ".join(margin.varied)
    if not what:
        return ["Its margin is not known: the step has no floating-point input or embedding to vary."]
    held = [f"on jittered {what}"] if margin.bears_jitter else []
    if margin.factor > 1:
        held.append(f"on {what} {margin.factor:g} times as large")
    said = [f"It also holds {', and '.join(held)}."] if held else []
    if margin.bears_jitter is False:
        said.append(f"It has no margin: it does not hold on jittered {what}, so expect other batches to fail.")
    elif margin.fails_at and margin.float32_fails:
        said.append(f"On {what} {margin.fails_at:g} times as large the code fails, in float32 too.")
    elif margin.fails_at:
        lead = "It" if margin.factor > 1 else "Its margin is small: it"
        said.append(f"{lead} does not hold on {what} {margin.fails_at:g} times as large.")
    return said
