"""What a run can have wrong while its outputs, and all its gradients together, are close to float32's."""

from __future__ import annotations

from ...model.dtypes import HALVES
from ...model.finding import Harm, Trial
from ...model.thresholds import THRESHOLDS
from ..words import listing, percent
from .facts import Facts, base, floats, makes_choice

_TIMES_TYPICAL = 6
_RUINED = 0.3  # Of one gradient or one row.
_STEPS = frozenset("round floor ceil trunc sign sgn frac remainder fmod floor_divide".split())


def off_gradients(run: Trial, dtype: str) -> dict[str, float]:
    """Those that are much further from float32's than the others are."""
    least = max(THRESHOLDS[dtype].harmless, 0.01, _TIMES_TYPICAL * (run.typical_grad_error or 0))
    return {name: error for name, error in run.gradient_errors.items() if error > least}


def of(run: Trial, dtype: str) -> set[str]:
    """Names that are the same for the same flaw in two runs."""
    rows = {"rows"} if (run.row_error or 0) > _RUINED else set()
    return rows | {f"{name}.grad" for name in off_gradients(run, dtype)} | set(run.lost_changes)


def harm(facts: Facts, run: Trial) -> Harm | None:
    """A flaw that is grave enough to search for its line."""
    if run.lost_changes:
        return "changes"
    if facts.format not in HALVES or _has_jumps(facts):
        return None
    if (run.row_error or 0) > _RUINED:
        return "rows"
    is_real = not (facts.recording.made_up_loss and facts.settings.dtype == "float16")
    return "one gradient" if is_real and size(run, "one gradient", facts.format) > _RUINED else None


def size(run: Trial, kind: Harm, dtype: str) -> float:
    if kind == "changes":
        return max(run.lost_changes.values(), default=0.0)
    return run.row_error or 0.0 if kind == "rows" else max(off_gradients(run, dtype).values(), default=0.0)


def described(run: Trial, kind: Harm, dtype: str) -> str:
    if kind == "changes":
        return f"{percent(size(run, kind, dtype))} of the change to {listing(list(run.lost_changes))} is lost"
    if kind == "rows":
        return (
            f"the worst row of the output is {percent(run.row_error or 0)} away from float32's, although the whole is "
            f"only {percent(run.output_error or 0)} away"
        )
    name, error = max(off_gradients(run, dtype).items(), key=lambda item: item[1])
    return (
        f"the gradient of {name} is {percent(error)} away from float32's, where the others are "
        f"{percent(run.typical_grad_error or 0)} away"
    )


def _has_jumps(facts: Facts) -> bool:
    """At a choice or a threshold, any rounding changes a few rows wholly, and that is healthy."""
    rounded: set[str | None] = set()
    for node in facts.nodes:
        if node.call.phase != "forward" or not node.outputs:
            continue
        if any(value.producer in rounded for value in node.inputs):
            is_threshold = floats(node.inputs) and not floats(node.outputs) and not base(node).startswith(("is", "_"))
            if makes_choice(node) or base(node) in _STEPS or is_threshold or (node.reason and not floats(node.outputs)):
                return True
            rounded.add(node.id)
        elif node.outputs[0].dtype in HALVES:
            rounded.add(node.id)
    return False
