"""The one graph form that every stage is recorded in."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from . import dtypes

Phase = Literal["forward", "backward", "recompute", "optimizer"]
Reason = Literal["autocast", "explicit", "promotion", "custom_fwd", "autograd", "internal", "fsdp"]
NodeKind = Literal["op", "view", "cast", "group", "opaque", "placeholder"]
Role = Literal["", "input", "parameter", "buffer", "gradient", "saved"]
MathMode = Literal["tf32", "fp16_accumulation"]
Status = Literal["ok", "empty", "skipped", "failed"]

GRADIENT_SUM = "sum of gradients"  # The call of the engine's additions, which have no forward op.
GRADIENT_STORE = "AccumulateGrad"  # The call that puts a gradient in `grad`.
WEIGHT_ROLES = ("parameter", "buffer")


class Site(NamedTuple):
    """A line of source code."""

    file: str
    line: int


@dataclass(slots=True, eq=False)
class Value:
    """One tensor at one moment. A write to a tensor makes a new Value.

    - `shape`: symbolic and ragged sizes are strings.
    - `producer`: the id of the node that made or last wrote it; None if it came from outside.
    - `name`, `role`: what the user calls it, for inputs, parameters, buffers and their gradients.
      What backward was started with has the role of a gradient too, named or not.
    - `low`, `high`: its least and greatest finite elements; `nonfinite`: how many are inf or NaN.
      All three are None where no real values were seen.
    - `typical`: the median magnitude of its nonzero elements, from a bounded sample.
    - `flushed`: for the result of a cast to float16 or float8, how many nonzero elements became zero.
    - `saturated`: for that of a cast to float8, how many were beyond its range.
    """

    dtype: str
    shape: tuple[int | str, ...]
    device: str
    producer: str | None = None
    name: str = ""
    role: Role = ""
    low: float | None = None
    high: float | None = None
    nonfinite: int | None = None
    typical: float | None = None
    flushed: int | None = None
    saturated: int | None = None

    @property
    def max_abs(self) -> float | None:
        return None if self.low is None or self.high is None else max(abs(self.low), abs(self.high))

    @property
    def numel(self) -> int | None:
        sizes = [size for size in self.shape if isinstance(size, int)]
        return math.prod(sizes) if len(sizes) == len(self.shape) else None

    @property
    def nbytes(self) -> int | None:
        return None if (numel := self.numel) is None else numel * dtypes.bits(self.dtype) // 8


@dataclass(slots=True, eq=False)
class Scope:
    """One run of something that holds calls: a module, a custom Function or op, or a subgraph.

    `name` is the class or op; `module` is the path of the innermost module, as in `named_modules()`.
    `is_torchs`: it is a module whose `forward` is torch's own code.
    """

    kind: Literal["module", "function", "subgraph"]
    name: str
    parent: Scope | None = None
    module: str = ""
    is_torchs: bool = False

    def lineage(self) -> list[Scope]:
        """The scopes from the outermost down to this one."""
        return [*self.parent.lineage(), self] if self.parent else [self]


@dataclass(slots=True, eq=False)
class Call:
    """What the user wrote, such as `linear`; in backward, a step of the autograd engine.

    - `site`: the innermost line outside torch. `user_site`: the innermost outside installed
      packages too, where that is another one.
    - `graph`: which graph of the stage; graph breaks make several.
    - `names_dtype`: the call was given a dtype as an argument.
    - `routine`: in the optimizer's phase, what it is a part of: "unscale", "clip", "AdamW.step", "update".
    """

    name: str
    phase: Phase = "forward"
    scope: Scope | None = None
    site: Site | None = None
    user_site: Site | None = None
    graph: int = 0
    names_dtype: bool = False
    routine: str = ""

    @property
    def module(self) -> str:
        return self.scope.module if self.scope else ""

    @property
    def function(self) -> Scope | None:
        """The innermost custom Function or op around this call."""
        scope = self.scope
        while scope and scope.kind != "function":
            scope = scope.parent
        return scope

    @property
    def group(self) -> str | None:
        return scope.name if (scope := self.function) else None


@dataclass(slots=True, eq=False)
class Node:
    """One op that ran, or one node of an FX graph.

    - `id`: unique in the capture. `op`: "aten.addmm.default". `name`: the FX node's own name.
    - `kind`: a "view" computes nothing; a "cast" copies, perhaps into another dtype; a "group" is
      the boundary of a custom Function or op, and follows the ops inside it; "opaque" is such a
      boundary around a kernel that could not be seen; a "placeholder" is an input of an FX graph.
    - `after`: ids of nodes that it reads other than through `inputs`, as a boundary reads its results.
    - `autocast`: the dtype of the region in force.
    - `listed`, `policy`: the op on autocast's lists that this node is a part of, and its list.
    - `promotes`: its operands take part in type promotion.
    - `reason`, `why`: where the dtype changes here, the cause as a word and as a sentence.
    - `reused`: ids of the casts that it took from autocast's weight cache.
    - `forward_id`: for a backward or recomputed node, its forward node.
    - `source_id`: the node of the previous stage that it came from. `eager_id`: its eager twin.
    - `error`: what it raised.
    - `may_differ`: under imitated rules, how the real device's kernel may differ.
    - `math_mode`: torch's settings let CUDA run this matrix kernel with fewer bits than its dtype suggests.
    - `flops`: of a matrix product, a convolution or attention, if its stage `has_flops`. None where they are unknown.
    """

    op: str
    call: Call
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    id: str = ""
    name: str = ""
    kind: NodeKind = "op"
    after: tuple[str, ...] = ()
    autocast: str | None = None
    listed: str | None = None
    policy: str | None = None
    promotes: bool = False
    reason: Reason | None = None
    why: str | None = None
    reused: tuple[str, ...] = ()
    forward_id: str | None = None
    source_id: str | None = None
    eager_id: str | None = None
    error: str | None = None
    may_differ: str | None = None
    math_mode: MathMode | None = None
    flops: int | None = 0

    @property
    def reads(self) -> tuple[str, ...]:
        """The ids of the nodes whose results it reads."""
        producers = [value.producer for value in self.inputs if value.producer]
        return tuple(dict.fromkeys([*producers, *self.after]))

    @property
    def short_op(self) -> str:
        """ "aten.addmm.default" as "addmm"."""
        return short_op(self.op)

    @property
    def device(self) -> str | None:
        values = self.outputs or self.inputs
        return values[0].device if values else None


@lru_cache(maxsize=4096)
def short_op(op: str) -> str:
    parts = op.removesuffix(".default").split(".")
    if parts[0] in ("torch", "Tensor", "operator", "builtins"):
        return parts[-1]
    return parts[1] if parts[0] == "aten" else ".".join(parts)


@dataclass(slots=True)
class Failure:
    """An exception, with the op that raised it if one did."""

    kind: str
    message: str
    phase: Phase = "forward"
    site: Site | None = None
    node_id: str | None = None


@dataclass(slots=True, frozen=True)
class GraphBreak:
    """A place where dynamo ended a graph, or gave up on a whole function."""

    reason: str
    site: Site | None


@dataclass(slots=True, frozen=True)
class SavedTensor:
    """Memory that eager autograd kept for backward, and the id of the first node that saved it.

    `float32_nbytes`: what it would take if the same ops ran in float32, where no cast makes a copy.
    """

    node_id: str
    dtype: str
    shape: tuple[int | str, ...]
    nbytes: int
    name: str = ""
    role: Role = ""
    float32_nbytes: int | None = None


@dataclass(slots=True)
class Stage:
    """The nodes of one stage in execution order, with all that must be said about them.

    `kept_notes` are sentences on what `kept` leaves out.
    """

    name: str
    nodes: list[Node] = field(default_factory=list)
    status: Status = "ok"
    notes: list[str] = field(default_factory=list)
    failure: Failure | None = None
    breaks: list[GraphBreak] = field(default_factory=list)
    kept: list[SavedTensor] = field(default_factory=list)
    has_flops: bool = False
    kept_notes: list[str] = field(default_factory=list)

    def calls(self) -> Iterator[tuple[Call, list[Node]]]:
        """Each run of consecutive nodes that share a call."""
        start = 0
        for end in range(1, len(self.nodes) + 1):
            if end == len(self.nodes) or self.nodes[end].call is not self.nodes[start].call:
                yield self.nodes[start].call, self.nodes[start:end]
                start = end

    def saved(self) -> list[Node]:
        """The placeholders that hold tensors saved for backward."""
        return [n for n in self.nodes if n.kind == "placeholder" and n.outputs[0].role == "saved"]


def is_collective(op: str) -> bool:
    """Whether an op, such as "c10d.allreduce_.default", exchanges data with other ranks."""
    namespace, _, name = op.partition(".")
    is_local = name.startswith(("wait_tensor", "_wrap_tensor", "check_for_nan", "mesh_"))
    return ("c10d" in namespace or namespace == "_dtensor") and not is_local


def position(node: Node) -> int:
    """Its index in its stage."""
    return position_of(node.id)


def position_of(node_id: str) -> int:
    return int(node_id[1:])


def engine_call(name: str, forward: Node | None, graph: int = 0) -> Call:
    """A step of the autograd engine is placed where its forward op was, and outside a custom Function."""
    if forward is None:
        return Call(name, "backward", graph=graph)
    call = forward.call
    scope = call.scope.parent if call.scope and forward.kind in ("group", "opaque") else call.scope
    return Call(name, "backward", scope, call.site, call.user_site, graph)


def principal(nodes: list[Node]) -> Node:
    """The node that does a call's work, as `addmm` does among the casts and views of `linear`."""
    return max(reversed(nodes), key=lambda n: (n.error is not None, n.kind != "view", n.kind != "cast"))
