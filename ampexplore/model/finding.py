"""What a diagnosis says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .graph import Phase

Severity = Literal["error", "warning", "note"]


@dataclass(slots=True)
class Finding:
    """One cause, with its consequences.

    - `check`: a stable kebab-case name.
    - `severity`: an "error" broke this run; a "warning" is a real mistake that has not, yet; a "note" is advice.
    - `nodes`: the ids of the nodes that it is about, the cause first.
    """

    check: str
    severity: Severity
    message: str
    fix: str = ""
    file: str | None = None
    line: int | None = None
    module: str = ""
    phase: Phase = "forward"
    nodes: tuple[str, ...] = ()


@dataclass(slots=True)
class Diagnosis:
    """What the checks that run the code again have found."""

    findings: list[Finding] = field(default_factory=list)
