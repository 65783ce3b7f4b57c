"""Stored tensors that were spoilt before the step: when the model was built, converted or loaded."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.dtypes import spacing
from ...model.evidence import Rounding
from ...model.graph import Node, Value
from ..words import percent
from .facts import Candidate, Facts

CHECKS = ("spoilt-before-training",)

_MOST_SPACINGS = 8  # Storing a table costs it under half a spacing, and a few ops in half precision cost a few.
_FROM_STORED = ("nonfinite-input", "positions-in-half")


def check(facts: Facts) -> Iterator[Candidate]:
    for rounding in facts.evidence.roundings:
        is_spoilt = (rounding.error or 0) > _MOST_SPACINGS * spacing(1.0, rounding.dtype)
        if is_spoilt and (readers := _readers(facts, rounding.name)):
            yield Candidate(
                "spoilt-before-training",
                "error",
                f"The buffer {rounding.name} is {percent(rounding.error or 0)} away from what the same code gives in "
                f"float32. It is computed from values that this line rounds to {rounding.dtype}.",
                f"Compute {rounding.name} in float32, and convert only the finished table.",
                readers[:1],
                rounding.site,
            )


def rounding_of(facts: Facts, value: Value) -> Rounding | None:
    if value.producer is not None:
        return None
    return next((rounding for rounding in facts.evidence.roundings if rounding.name == value.name), None)


def blame_conversions(facts: Facts, candidates: list[Candidate]) -> None:
    """Where the harm comes from a stored tensor, the line that rounded it is the one to change."""
    for candidate in candidates:
        if candidate.check not in _FROM_STORED or not candidate.nodes:
            continue
        reader = candidate.nodes[0]
        for value in reader.inputs:
            rounding = rounding_of(facts, value)
            if rounding and _explains(candidate, value, rounding):
                candidate.message += f" {value.name} was rounded to {rounding.dtype} at {facts.place(rounding.site)}."
                candidate.site = rounding.site if value.role == "buffer" else candidate.site
                break


def _explains(candidate: Candidate, value: Value, rounding: Rounding) -> bool:
    if candidate.check == "nonfinite-input":
        return bool(value.nonfinite) and rounding.dtype == "float16"
    return value.role == "buffer"


def _readers(facts: Facts, name: str) -> list[Node]:
    return [node for node in facts.nodes if any(v.name == name and v.producer is None for v in node.inputs)]
