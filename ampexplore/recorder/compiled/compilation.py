"""What one run under torch.compile has left: its graphs, breaks and failure."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from ...model.graph import Failure, GraphBreak, Role, Site

MARK = "ampexplore_autocast"


@dataclass(slots=True, frozen=True)
class AutocastMark:
    """Left on an FX node that was traced inside a listed op. `casts`: autocast changed a dtype here."""

    op: str
    policy: str
    dtype: str
    casts: bool


class AutogradNode(NamedTuple):
    """The autograd node that a line of compiled autograd's code belongs to, and its eager forward op."""

    file: str
    position: int
    name: str
    forward_id: str | None


@dataclass(slots=True)
class CompiledGraph:
    """One graph of dynamo's and what AOTAutograd made of it.

    `modules` (id and class), `stack` and `site` are what was running in Python around it; `inputs` names its
    placeholders where the capture knows them.
    """

    dynamo: fx.GraphModule
    inputs: list[tuple[str, Role]]
    modules: list[tuple[int, str]]
    stack: list[tuple[str, int]]
    site: Site | None
    autocast: str | None
    forward: fx.GraphModule | None = None
    backward: fx.GraphModule | None = None
    aot_failure: Failure | None = None
    runs: int = 0


@dataclass(slots=True)
class Compilation:
    """`loose_ops` counts the ops of the compiled code that ran outside every graph."""

    graphs: list[CompiledGraph] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)
    failure: Failure | None = None
    raised: dict[int, fx.Node] = field(default_factory=dict)  # By the id of the exception.
    failed_node: fx.Node | None = None
    real_dtypes: dict[fx.Node, list[str]] = field(default_factory=dict)  # Where tracing had others.
    autograd_nodes: dict[tuple[str, int], AutogradNode] = field(default_factory=dict)  # By file and line.
    loose_ops: int = 0
