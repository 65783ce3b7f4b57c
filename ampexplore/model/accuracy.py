"""What mixed precision cost, measured against a float32 run."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(slots=True)
class SiteError:
    """The errors of one call site. `nodes` are the ids of its eager nodes."""

    nodes: tuple[str, ...]
    local_error: float | None = None
    rel_error: float | None = None
    share: float | None = None


@dataclass(slots=True)
class Accuracy:
    sites: list[SiteError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
