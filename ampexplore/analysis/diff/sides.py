"""One side of a comparison: a recording, and which of its stages."""

from __future__ import annotations

from dataclasses import dataclass, fields

from ...model.dtypes import HALVES
from ...model.graph import Failure, Stage
from ...model.recording import Recording, Settings
from .work import Works

BOTH_AOT_STAGES = "aot"
_BACKWARD_STAGES = ("aot_backward", "compiled_autograd")
_SPELLED = {"dtype": "{}", "mode": "{}", "device": "{}", "rules": "{} rules"}


def stages_needed(name: str, mode: str) -> tuple[str, ...]:
    """The stages that must have been captured before this one can be compared."""
    if name == BOTH_AOT_STAGES and mode != "train":
        return ("aot_inference",)
    return ("aot_forward", "aot_backward") if name in (BOTH_AOT_STAGES, "aot_forward", "aot_backward") else (name,)


@dataclass(slots=True, frozen=True)
class StageSide:
    """`name` is a stage, or "aot" for AOTAutograd's forward and backward together."""

    recording: Recording
    name: str = "eager"

    @property
    def stages(self) -> list[Stage]:
        return [self.recording.stages[name] for name in stages_needed(self.name, self.recording.settings.mode)]

    @property
    def phases(self) -> set[str]:
        if self.name in _BACKWARD_STAGES:
            return {"backward", "recompute"}
        only_forward = self.name in ("aot_forward", "aot_inference") or self.recording.settings.mode != "train"
        return {"forward"} if only_forward else {"forward", "backward", "recompute", "optimizer"}

    @property
    def failure(self) -> Failure | None:
        return next((stage.failure for stage in self.stages if stage.failure), None)

    @property
    def traces_backward_with_forward(self) -> bool:
        return self.name not in ("eager", "compiled_autograd")

    def works(self) -> Works:
        nodes = [node for stage in self.stages for node in stage.nodes]
        failure = self.failure
        if self.name == "compiled_autograd":  # Its forward runs eagerly.
            eager = self.recording.stages["eager"]
            nodes[:0] = [node for node in eager.nodes if node.call.phase == "forward"]
            failure = eager.failure if failure and failure.phase == "forward" else failure
        return Works(self.recording, nodes, failure.node_id if failure else None)


def _setting(recording: Recording, name: str) -> object:
    """With no region of ours, the dtype is a default that the code may never have met."""
    if name == "dtype" and (not recording.settings.autocast or recording.settings.recorded):
        values = (value for node in recording.stages["eager"].nodes for value in node.outputs)
        used = {value.dtype for value in values}
        return next((dtype for dtype in (recording.settings.dtype, *HALVES, "float32") if dtype in used), "float64")
    return getattr(recording.settings, name)


def labels(a: StageSide, b: StageSide) -> tuple[str, str]:
    """What tells the two sides apart."""
    words = [(a.name, b.name)] if a.name != b.name else []
    for name in (field.name for field in fields(Settings) if field.name != "recorded"):
        ours, theirs = (_setting(side.recording, name) for side in (a, b))
        if ours != theirs:
            spelled = _SPELLED.get(name, name + "={}")
            words.append((spelled.format(ours), spelled.format(theirs)))
    if not words:
        return "a", "b"
    return ", ".join(word for word, _ in words), ", ".join(word for _, word in words)
