"""What a check of an op says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .finding import Finding

CellOutcome = Literal["right", "wrong", "refused", "skipped"]

# Columns of the table that stand for no tensor.
MEMORY, FAKE_KERNEL = "memory", "fake kernel"

OP_CHECKS = tuple(
    """
    op-values op-autocast op-mixed-dtypes op-size op-layout op-gradient-layout op-range op-grad-mode op-reuse
    op-compiled op-derivative op-unwritten op-out-of-bounds op-overwrites op-fake op-raises op-dtype op-assumes
    """.split()
)


@dataclass(slots=True, frozen=True)
class Cell:
    """One result of the op under one condition.

    `error` and `allowed` are relative L2 distances, and None where nothing was measured. `detail` says why the result
    is not right.
    """

    condition: str
    result: str
    dtype: str
    outcome: CellOutcome
    error: float | None = None
    allowed: float | None = None
    detail: str = ""


@dataclass(slots=True)
class OpFinding(Finding):
    """A finding with the simplest `condition` that shows it, and plain torch `code` that reproduces it.

    `also_under` are the other conditions that show it.
    """

    condition: str = ""
    code: str = ""
    also_under: tuple[str, ...] = ()

    def without_code(self) -> Finding:
        """As a capture holds it, which may be saved, or shared without its source."""
        return Finding(self.check, self.severity, self.message, "", self.file, self.line, phase=self.phase)


@dataclass(slots=True)
class OpVerdict:
    """All cells in the order of their conditions, and what follows from them.

    - `families`: by condition, the heading that it stands under.
    - `checked`, `unchecked`, `incomplete`: sentences, as in a `Diagnosis`.
    - `scope`: a sentence for the headline, if a whole side of the op was out of reach.
    - `unsafe`: the conditions under which it writes out of bounds.
    - `calls`: how often the op's forward ran.
    """

    cells: list[Cell] = field(default_factory=list)
    families: dict[str, str] = field(default_factory=dict)
    findings: list[OpFinding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)
    scope: str = ""
    unsafe: set[str] = field(default_factory=set)
    calls: int = 0
