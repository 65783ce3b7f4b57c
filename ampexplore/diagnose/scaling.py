"""Whether the gradients follow the loss scale, as a GradScaler counts on. Only the user's own backward code may not."""

from __future__ import annotations

from ..analysis.checks import scaling
from ..analysis.checks.facts import Facts
from ..model.finding import Unscaled
from ..model.recording import Recording
from ..recorder.eager.observer import trace_eager
from ..rerun.loss_scale import with_scale
from ..rerun.rerun import Rerun
from ..rerun.widening import AllInFloat32
from .judge import Judge
from .reruns import Reruns


def unscaled_gradient(reruns: Reruns, facts: Facts) -> Unscaled | None:
    """Find a gradient that does not follow the loss scale. That costs a run, and another to find the line."""
    scale, reference = scaling.scale_in_doubt(facts), reruns.reference
    if scale is None or reference.exception or not reference.gradients:
        return None
    program = with_scale(reruns.program.variant(loss_scale=1.0), 1.0)
    plain = reruns.run("running in float32 with no loss scale", reruns.plan(default=AllInFloat32()), program)
    if plain.exception:
        return None
    divisor = scale if reference.ran_own_backward else 1.0
    scaled = Rerun(gradients={name: gradient / divisor for name, gradient in reference.gradients.items()})
    # In float32 a scale that is a power of two changes no digit at all, but another changes what is only noise.
    noise = {found.name for found in reruns.judge.glance(reruns.mixed).of_kind("gradient") if found.is_noise}
    trial = Judge(Rerun(gradients=plain.gradients), "float32", reruns.masks).glance(scaled)
    grave = [found for found in trial.of_kind("gradient") if found.is_grave and found.name not in noise]
    if not grave:
        return _unscaled_update(reruns, facts, plain, scale, noise)
    worst = max(grave, key=lambda found: found.error)
    reruns.announce("looking for the gradient that ignores the loss scale")
    recording = facts.recording
    program = reruns.program.variant(loss_scale=scale / 4 if recording.settings.loss_scale != 1 else 1.0)
    again = Recording(recording.title, program.settings, recording.torch_version)
    stage, _ = trace_eager(with_scale(program, scale / 4), again)
    node = scaling.first_that_ignores(facts, stage.nodes, 1 / 4)
    return Unscaled(worst.name, worst.error, scale, node.id if node else None)


def _unscaled_update(reruns: Reruns, facts: Facts, plain: Rerun, scale: float, noise: set[str]) -> Unscaled | None:
    """Find an update that depends on the scale though backward follows it, as the code edits the gradients."""
    node = scaling.likeliest_edit(facts)
    updates = {name: change for name, change in plain.changes.items() if name in plain.gradients and name not in noise}
    trial = Judge(Rerun(changes=updates), "float32", reruns.masks).glance(Rerun(changes=reruns.reference.changes))
    worst = max((found for found in trial.off if found.is_grave), key=lambda found: found.error, default=None)
    return Unscaled(worst.name, worst.error, scale, node.id) if worst and node else None
