"""What the checks need to know of a run, beyond its ops."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Evidence:
    """Gathered while the eager stage runs."""
