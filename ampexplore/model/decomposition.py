"""What one call is made of."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(slots=True)
class Decompositions:
    """The trees that a capture has worked out. `tree_of` leads from a node's id to its tree."""

    tree_of: dict[str, int] = field(default_factory=dict)
