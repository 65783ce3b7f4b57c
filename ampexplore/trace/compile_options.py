"""How the compiled stages of a capture are traced."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, frozen=True)
class CompileOptions:
    decompositions: Any = None
    dynamic: bool = False


def from_request(decompositions: Any, dynamic: Any) -> CompileOptions:
    """Called while `capture` runs."""
    return CompileOptions(decompositions, dynamic)
