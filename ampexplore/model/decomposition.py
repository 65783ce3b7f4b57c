"""What one call is made of. Trees hold no shapes and no names of tensors, so equal calls share one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .graph import NodeKind

Level = Literal["core", "inductor", "prims"]
LEVEL_TITLES: dict[Level, str] = {"core": "Core ATen", "inductor": "Inductor", "prims": "Prims"}

HIDDEN_UPCAST = "hidden upcast"
ROUNDED = "rounded"
BORROWED = (
    "The reference columns and the modes were traced on an earlier call that ran the same ops in the same dtypes, "
    "with other sizes, indices or scalars. Capture.decompose(id) traces this very call."
)
NO_COMPILER = "no compiled stage had been captured. Capture.decompose(id) traces it"


class Why(NamedTuple):
    """A reason, and the file and line of the kernel or rule that it speaks of."""

    text: str
    source: str = ""


@dataclass(slots=True, frozen=True)
class Step:
    """One op at one level.

    - `mark`: how it changes precision: a Node's `reason`, `HIDDEN_UPCAST` or `ROUNDED`.
    - `via`: the composite ops, calls or rules that led to it, outermost first.
    """

    op: str
    in_dtypes: tuple[str, ...]
    out_dtypes: tuple[str, ...]
    kind: NodeKind = "op"
    mark: str = ""
    via: tuple[str, ...] = ()
    why: Why = Why("")  # noqa: RUF009


@dataclass(slots=True, frozen=True)
class Expansion:
    """What a decomposition table makes of an op.

    - `outcome`: only a "split" has `steps`. A "matrix" kernel is left whole on purpose;
      "unknown" means that the rule could not be followed.
    - `returns`: the dtypes of the op's results at this level.
    """

    level: Level
    outcome: Literal["split", "whole", "matrix", "unknown"]
    why: Why
    returns: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()


@dataclass(slots=True, frozen=True)
class Branch:
    """An op that ran, with its reference decompositions. `operand`: the argument that a cast is for."""

    step: Step
    backward: bool = False
    operand: str = ""
    expansions: tuple[Expansion, ...] = ()


@dataclass(slots=True, frozen=True)
class Route:
    """The forward ops that reach a backend in one mode, in eager or through AOTAutograd."""

    tracer: Literal["eager", "aot"]
    mode: str
    steps: tuple[Step, ...] = ()
    error: str = ""


class Registration(NamedTuple):
    """A kernel in the dispatcher. One in the Python dispatcher applies only while a compiler traces."""

    op: str
    key: str
    source: str
    tracing_only: bool = False


@dataclass(slots=True, frozen=True)
class Tree:
    """One call.

    - `why`: why it split or stayed whole. `autocast`: what autocast did to it.
    - `differences`: the causes of what differs among `routes`.
    """

    call: str
    in_dtypes: tuple[str, ...]
    out_dtypes: tuple[str, ...]
    why: Why
    autocast: str = ""
    branches: tuple[Branch, ...] = ()
    routes: tuple[Route, ...] = ()
    differences: tuple[Why, ...] = ()
    registrations: tuple[Registration, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def is_borrowed(self) -> bool:
        return BORROWED in self.notes

    @property
    def lacks_aot(self) -> bool:
        return any(route.error == NO_COMPILER for route in self.routes)


@dataclass(eq=False)
class Decompositions:
    """The trees that a capture has worked out. `tree_of` leads from a node's id to its tree.

    `noted` is set while the arguments of the calls are at hand. It is no field, so a loaded capture lacks it.
    """

    noted = False
    trees: list[Tree] = field(default_factory=list)
    tree_of: dict[str, int] = field(default_factory=dict)


def short_name(op: str) -> str:
    """ "aten.addmm.default" as "addmm", and "mylib.scale.default" as "mylib.scale"."""
    parts = op.split(".")
    return parts[1] if parts[0] in ("aten", "prims") and len(parts) > 1 else ".".join(parts[:2])
