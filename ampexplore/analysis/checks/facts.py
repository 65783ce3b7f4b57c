"""What every check starts from, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import dropwhile
from typing import Literal

from ...model.dtypes import HALVES, is_float
from ...model.finding import Diagnosis, Severity, Trial
from ...model.graph import GRADIENT_SUM, Failure, Node, Phase, Site, Value, position, position_of, short_op
from ...model.op_names import MATRIX_KERNELS, RANKINGS
from ...model.recording import Recording, ScalerStep
from ..coarseness import judged_as
from ..compute import read_values
from ..scale_by_hand import guards_against_overflow, scale_of_skipped_step
from ..words import figure, listing

MATRIX_OPS = MATRIX_KERNELS | {"addr", "matmul", "linear"}
# Errors that say that something broke, and not which rounding broke it.
UNEXPLAINED = ("nonfinite", "precision-exception")
# Names of calls that would read as plain words.
_SPELLED = {name: f".{name}()" for name in "to type float half bfloat16 double long int".split()} | {
    GRADIENT_SUM: "a sum of gradients",
    "setitem": "the assignment",
    "getitem": "the indexing",
}


@dataclass(slots=True)
class CandidateFix:
    """A fix that `diagnose` can try: nodes in float32, a loss scale, a Function's decorators, a later backward."""

    kind: Literal["float32", "loss_scale", "decorators", "cast_inputs", "backward_outside"]
    nodes: tuple[str, ...] = ()
    scale: float = 1.0
    function: str = ""

    def described(self, facts: Facts) -> str:
        if self.kind == "float32":
            calls = (node.call for node in sorted((facts.by_id[node_id] for node_id in self.nodes), key=position))
            return f"{listing([facts.place(call.site) for call in calls])} in float32"
        if self.kind == "loss_scale":
            return f"a loss scale of {figure(self.scale)}"
        return (
            "backward outside the region" if self.kind == "backward_outside" else f"these decorators on {self.function}"
        )


@dataclass(slots=True)
class Candidate:
    """A finding before it is weighed against the others.

    - `site`: the line to blame, if not that of the first node.
    - `covers`: ids of nodes where a fault is a mere consequence of this one.
    - `to_try`: the fix in a form that `diagnose` can run.
    - `if_harmed`: a ceiling. Only if its own fix has helped, its severity rises to that of the harm, up to this.
    - `if_unharmed`: its severity where its fix has not helped or was not tried, and the results are close to float32's.
    - `weight`: orders notes, in bytes. `absorbed`: its message already tells of a consequence.
    - `tells_of_failure`: its message already tells of the exception that ended the run.
    """

    check: str
    severity: Severity
    message: str
    fix: str
    nodes: list[Node]
    site: Site | None = None
    phase: Phase | None = None
    covers: set[str] = field(default_factory=set)
    to_try: CandidateFix | None = None
    if_harmed: Severity | None = None
    if_unharmed: Severity | None = None
    weight: float = 0.0
    absorbed: bool = False
    confirmed: str = ""
    tells_of_failure: bool = False

    @property
    def blamed(self) -> Site | None:
        return self.site or (self.nodes[0].call.site if self.nodes else None)

    @property
    def explains(self) -> bool:
        """Whether it is an error that says which rounding broke the run."""
        return self.severity == "error" and self.check not in UNEXPLAINED

    @property
    def key(self) -> str:
        """What a diagnosis files its patch under."""
        return f"{self.check} {self.nodes[0].id if self.nodes else ''}"


def in_float32(nodes: Iterable[Node]) -> CandidateFix:
    return CandidateFix("float32", tuple(node.id for node in nodes))


def base(node: Node) -> str:
    """ "add" for `add.Tensor`, `add_.Tensor` and `_foreach_add_.List`."""
    return _base_of(node.op)


@lru_cache(maxsize=4096)
def _base_of(op: str) -> str:
    return short_op(op).removeprefix("_foreach_").rstrip("_")


def in_place(node: Node) -> bool:
    return node.short_op.endswith("_")


def is_half(node: Node) -> bool:
    return bool(node.outputs) and node.outputs[0].dtype in HALVES


def makes_choice(node: Node) -> bool:
    gives_indices = any(value.dtype == "int64" for value in node.outputs)
    return gives_indices and (base(node) in RANKINGS or base(node) == "multinomial")


def floats(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if is_float(value.dtype)]


def _foreseen_failure(nodes: list[Node]) -> Failure | None:
    """Fake kernels let operands of two dtypes through where real ones do not."""
    for node in nodes:
        if base(node) in MATRIX_OPS and len({value.dtype for value in floats(node.inputs)}) > 1:
            message = f"with real tensors, {base(node)} refuses operands of two dtypes"
            return Failure("RuntimeError", message, node.call.phase, node.call.site, node.id)
    return None


class Facts:
    """One recording, with the indexes that the checks share."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.settings, self.evidence = recording, recording.settings, recording.evidence
        self.by_id, self.place = recording.by_id, recording.place
        self.stage = recording.stages["eager"]
        self.nodes, self.failure = self.stage.nodes, self.stage.failure
        if self.settings.fake and self.failure is None:
            self.failure = _foreseen_failure(self.nodes)
        self.failed = self.by_id.get(self.failure.node_id or "") if self.failure else None
        self.failure_id = self.failed.id if self.failed else "exception"  # What a candidate covers, if it explains it.
        self.diagnosis = recording.diagnosis or Diagnosis()
        self.failed_checks: list[str] = []

    def note_failed_checks(self, names: Sequence[str], error: Exception) -> None:
        checks = listing([f"`{name}`" for name in names])
        self.failed_checks.append(f"{checks}: ampexplore's own check raised {error!r}. Please report that.")

    def trial_of(self, candidate: Candidate) -> Trial | None:
        """The run that a diagnosis has made with a candidate's patch, or else with its `to_try`."""
        if patch := self.diagnosis.patches.get(candidate.key):
            return patch.trial
        if candidate.nodes and candidate.to_try:
            return self.diagnosis.trials.get(candidate.nodes[0].id)
        return None

    def maker(self, value: Value) -> Node | None:
        return self.by_id[value.producer] if value.producer else None

    def stored(self, value: Value) -> Value | None:
        """The tensor from outside the run that a value is, or is a view or a later state of."""
        node = self.maker(value)
        if node is None or node.id not in self.states:
            return None if node else value
        index = next(index for index, output in enumerate(node.outputs) if output is value)
        return self.stored(node.inputs[index]) if index and in_place(node) else self.states[node.id]

    def scalars(self, node: Node) -> dict[str, float]:
        return self.evidence.scalars.get(node.id, {})

    def readers(self, node: Node) -> Sequence[Node]:
        """The nodes whose results depend on the elements of this one's."""
        return self._readers[position(node)] or ()

    @cached_property
    def _readers(self) -> list[list[Node] | None]:
        found: list[list[Node] | None] = [None] * len(self.nodes)
        for node in self.nodes:
            for read in {*(value.producer for value in read_values(node) if value.producer), *node.after}:
                if (others := found[at := position_of(read)]) is None:
                    found[at] = [node]
                else:
                    others.append(node)
        return found

    @cached_property
    def states(self) -> dict[str, Value]:
        """For each node that views or overwrites a tensor from outside the run, that tensor."""
        found: dict[str, Value] = {}
        for node in self.nodes:
            if node.inputs and (node.kind == "view" or in_place(node)):
                target = node.inputs[0]
                if state := found.get(target.producer) if target.producer else target:
                    found[node.id] = state
        return found

    @cached_property
    def gradients(self) -> set[str]:
        """The nodes whose results are gradients. Backward also computes with what forward saved, and makes zeros."""
        found: set[str] = set()
        for node in self.nodes:
            if node.call.phase == "backward":
                values = floats(read_values(node))
                is_marked = any(value.role == "gradient" for value in (*values, *node.outputs))
                if is_marked or found.intersection(node.after) or any(value.producer in found for value in values):
                    found.add(node.id)
        return found

    @property
    def format(self) -> str:
        """What the thresholds of its errors go by."""
        return judged_as(self.recording)

    @cached_property
    def goes_on_after_a_skip(self) -> bool:
        """Whether a model runs again after a GradScaler has skipped an update."""
        first = next((step.first_node for step in self.recording.scaler_steps if step.skipped), len(self.nodes))
        after_the_step = dropwhile(lambda node: node.call.phase != "optimizer", self.nodes[first:])
        return any(node.call.phase == "forward" and base(node) in MATRIX_OPS for node in after_the_step)

    def without_excused_overflow(self, run: Trial) -> Trial:
        """Gradients may overflow under a loss scale, and their range means nothing under a made-up loss.

        A run in which they do is then judged by its outputs. Those do not count either after a skipped update.
        """
        is_scaled = self.plain_scale > 1 or self.recording.scaler_steps
        is_made_up = self.recording.made_up_loss and self.settings.dtype == "float16"
        if run.finite_gradients or not (is_scaled or is_made_up):
            return run
        outputs = [] if self.goes_on_after_a_skip else [*run.of_kind("output"), *run.of_kind("row")]
        return replace(run, finite_gradients=True, deviations=outputs)

    @cached_property
    def uses_autocast(self) -> bool:
        return any(node.autocast for node in self.nodes)

    def scaler_step(self, node: Node) -> ScalerStep | None:
        """The round of a GradScaler that a node is in."""
        return next((step for step in reversed(self.recording.scaler_steps) if step.first_node <= position(node)), None)

    def scale_at(self, node: Node) -> float:
        """What the loss was multiplied by, for the backward pass that a node is in."""
        return step.scale if (step := self.scaler_step(node)) else self.plain_scale

    @cached_property
    def plain_scale(self) -> float:
        """The loss scale where there is no GradScaler: the capture's, or one that the code applies and guards."""
        if self.settings.loss_scale != 1 or self.recording.scaler_steps or not self.evidence.specials:
            return self.settings.loss_scale
        return scale_of_skipped_step(self.nodes) if guards_against_overflow(self.nodes) else 1.0

    def name(self, node: Node) -> str:
        """A node by the call that the user wrote: "linear", "the backward of linear"."""
        forward = self.by_id.get(node.forward_id or "")
        if node.call.phase == "backward" and forward and not node.call.group and "Backward" in node.call.name:
            return f"the backward of {_SPELLED.get(forward.call.name, forward.call.name)}"
        return _SPELLED.get(node.call.name, node.call.name)

    def at(self, node: Node) -> str:
        return self.name(node) + (f" at {self.place(node.call.site)}" if node.call.site else "")

    def same_call(self, node: Node) -> list[Node]:
        """A node, and its neighbours that the same call ran."""
        start = end = position(node)
        while start and self.nodes[start - 1].call is node.call:
            start -= 1
        while end < len(self.nodes) and self.nodes[end].call is node.call:
            end += 1
        return self.nodes[start:end]

    def upstream(self, values: Iterable[Value], through: Callable[[Node], bool], most: int = 40) -> Iterator[Node]:
        """The nodes behind some values, nearest first. The walk goes on only `through` some of them."""
        queue = [value.producer for value in values if value.producer]
        seen = set(queue)
        for node_id in queue:
            yield (node := self.by_id[node_id])
            if len(queue) < most and through(node):
                earlier = node.after or [value.producer for value in read_values(node) if value.producer]
                queue += [other for other in dict.fromkeys(earlier) if other not in seen]
                seen.update(earlier)

    def downstream(self, start: Node, through: Callable[[Node], bool], most: int = 40) -> Iterator[Node]:
        """The same for the nodes that read one, within its phase."""
        queue, seen = [start], {start}
        for node in queue:
            for reader in self.readers(node)[:most]:
                if reader not in seen and reader.call.phase == start.call.phase:
                    seen.add(reader)
                    yield reader
                    if len(queue) < most and through(reader):
                        queue.append(reader)
