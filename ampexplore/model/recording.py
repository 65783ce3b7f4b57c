"""Everything that a capture has recorded."""

from __future__ import annotations

from dataclasses import dataclass, field

from .accuracy import Accuracy
from .decomposition import Decompositions
from .evidence import Evidence
from .finding import Diagnosis, Finding
from .graph import Node, NodeKind, Site, Stage, Value
from .plan import SavedPlan
from .repair import SavedRepair
from .sketches import Sketches
from .trend import Trend

MODES = ("train", "no_grad", "inference")
RULES = ("cpu", "cuda", "xpu", "mps")
STAGE_TITLES = {
    "eager": "Eager",
    "dynamo": "Dynamo",
    "aot_forward": "AOT forward",
    "aot_backward": "AOT backward",
    "aot_inference": "AOT inference",
    "compiled_autograd": "Compiled autograd",
    "inductor": "Inductor",
}
# A node's id is its stage's letter and its position.
ID_PREFIXES = dict(zip(STAGE_TITLES, "edfbicn", strict=True))


def stages_of(mode: str) -> tuple[str, ...]:
    """The compiled stages that one compilation in this mode gives."""
    return ("dynamo", "aot_forward", "aot_backward") if mode == "train" else ("dynamo", "aot_inference")


@dataclass(slots=True, frozen=True)
class Settings:
    """How the code was run. `device` is where the tensors are, `rules` whose cast lists applied.

    `recorded`: a block of the user's own was observed as it ran, so it cannot run again.
    """

    dtype: str
    mode: str
    device: str
    rules: str
    autocast: bool = True
    backward_in_autocast: bool = False
    loss_scale: float = 1.0
    fake: bool = False
    recorded: bool = False

    @property
    def imitated(self) -> bool:
        return self.rules != self.device


@dataclass(slots=True)
class Source:
    """The lines of one file that lie near recorded sites, and a short name to show for it."""

    label: str
    lines: dict[int, str] = field(default_factory=dict)
    digest: str = ""  # Of the whole text, to tell whether the file has changed since.


@dataclass(slots=True, frozen=True)
class ScalerStep:
    """One round of a GradScaler, from the eager node at position `first_node` on.

    `skipped` is None if no optimizer step was asked for.
    """

    scale: float
    skipped: bool | None
    first_node: int


@dataclass(slots=True)
class Recording:
    """The stages captured so far, and what was measured by running the code again.

    - `notes` hold for all stages. `made_up_loss`: the ranges of gradients mean nothing.
    - `site`: the line that made the capture. Ops with no line of their own have it.
    - `uses_compile`: the code is, or calls, the result of `torch.compile`.
    - `rank`, `world_size`: the process, in a distributed job.
    - `tf32`: the kinds of op ("matmul", "conv", "rnn") that ran on CUDA, in any dtype, while TF32 was on for them.
    - `fused_dropout`: the ids of the eager nodes that drew a dropout mask within a fused kernel.
    - `graph_replays`: how often the code replayed a CUDA graph.
    - `unrecorded_ops`: how many ran after the recording was full. `uses_threads`: another thread did some work.
    - `lines_on_cpu`: under imitated rules, those that computed with tensors which the code keeps on the CPU.
    - `sketches`: only in a file that was saved with them.
    - `has_replay`: the recorded block was kept so that it can run again. `trend`: of the watched steps before it.
    - `latest_result`: "Accuracy", "Repair" or "Plan", if that was asked for last. A report opens on it.
    - `op_findings`: what `check_op` found under the condition that this is a capture of.
    - `by_id` is an index of the stages' nodes.
    """

    title: str
    settings: Settings
    torch_version: str
    stages: dict[str, Stage] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    site: Site | None = None
    made_up_loss: bool = False
    uses_compile: bool = False
    scaler_steps: list[ScalerStep] = field(default_factory=list)
    rank: int = 0
    world_size: int = 1
    evidence: Evidence = field(default_factory=Evidence)
    diagnosis: Diagnosis | None = None
    accuracy: Accuracy | None = None
    decompositions: Decompositions = field(default_factory=Decompositions)
    tf32: tuple[str, ...] = ()
    fused_dropout: tuple[str, ...] = ()
    graph_replays: int = 0
    repair: SavedRepair | None = None
    sketches: Sketches | None = None
    has_replay: bool = False
    trend: Trend | None = None
    plan: SavedPlan | None = None
    latest_result: str = ""
    op_findings: list[Finding] = field(default_factory=list)
    unrecorded_ops: int = 0
    uses_threads: bool = False
    lines_on_cpu: tuple[Site, ...] = ()
    coarsest: str | None = field(default=None, init=False)  # A cache of `analysis.coarseness`.
    by_id: dict[str, Node] = field(default_factory=dict)

    def add(self, stage: Stage) -> None:
        self.stages[stage.name] = stage
        self.by_id |= {node.id: node for node in stage.nodes}

    def place(self, site: Site | None) -> str:
        """A site as "model.py:15"."""
        if site is None:
            return ""
        source = self.sources.get(site.file)
        return f"{source.label if source else site.file}:{site.line}"

    def code(self, site: Site | None) -> str:
        source = site and self.sources.get(site.file)
        return source.lines.get(site.line, "").strip() if site and source else ""

    def origin(self, value: Value, through: tuple[NodeKind, ...] = ("view", "cast")) -> Value:
        """The value that this one is a mere view or cast of."""
        while value.producer and not value.name and value.role != "gradient":
            node = self.by_id[value.producer]
            if node.kind not in through or len(node.inputs) != 1:
                break
            value = node.inputs[0]
        return value
