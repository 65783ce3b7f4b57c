"""Whether the gradients follow the loss scale, as a GradScaler counts on. Only the user's own backward code may not."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ...analysis.checks import scaling
from ...analysis.checks.facts import Facts
from ...model.finding import Unscaled
from ...model.recording import Recording
from ..eager.observer import trace_eager
from ..internals.dispatcher import unobserved
from ..internals.hook_points import hook_overrides
from ..program.program import Program
from ..replay.rerun import Rerun
from ..replay.widening import AllInFloat32
from .comparison import Comparison
from .judge import gradient_errors

_LEAST_ERROR = 0.02  # In float32 a scale that is a power of two changes no digit at all.


def unscaled_gradient(runs: Comparison, facts: Facts) -> Unscaled | None:
    """It costs a run, and another to find the line."""
    scale, reference = scaling.scale_in_doubt(facts), runs.reference
    if scale is None or reference.exception or not reference.gradients:
        return None
    program = replace(runs.program.variant(loss_scale=1.0), region=partial(with_scale, runs.program, 1.0))
    plain = runs.run("running in float32 with no loss scale", runs.plan(default=AllInFloat32()), program)
    if plain.exception:
        return None
    divisor = scale if reference.ran_own_backward else 1.0
    scaled = Rerun(gradients={name: gradient / divisor for name, gradient in reference.gradients.items()})
    errors = gradient_errors(scaled, plain)
    name = max(errors, key=errors.__getitem__, default="")
    if not errors.get(name, 0.0) > _LEAST_ERROR:
        return None
    runs.announce("looking for the gradient that ignores the loss scale")
    recording = facts.recording
    program = runs.program.variant(loss_scale=scale / 4 if recording.settings.loss_scale != 1 else 1.0)
    again = Recording(recording.title, program.settings, recording.torch_version)
    stage, _ = trace_eager(replace(program, region=partial(with_scale, runs.program, scale / 4)), again)
    node = scaling.first_that_ignores(facts, stage.nodes, 1 / 4)
    return Unscaled(name, errors[name], scale, node.id if node else None)


@contextmanager
def with_scale(program: Program, scale: float) -> Iterator[None]:
    """Each GradScaler starts from this scale."""
    started: list[Any] = []

    def start(stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not any(scaler is other for other in started):
            started.append(scaler)
            stack.callback(vars(scaler).update, {name: vars(scaler).get(name) for name in ("_scale", "_init_scale")})
            scaler._init_scale = scale
            if getattr(scaler, "_scale", None) is not None:
                with unobserved():
                    scaler._scale = scaler._scale.new_full((), scale)
        return stock(scaler, *args, **kwargs)

    with program.region(), ExitStack() as stack:
        hook_overrides(stack, "torch.amp.GradScaler.scale", start)
        yield
