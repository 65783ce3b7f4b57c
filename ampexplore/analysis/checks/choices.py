"""Choices among scores that half precision cannot tell apart."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Node
from ..words import figure, percent
from .facts import MATRIX_OPS, Candidate, Facts, base, in_float32, is_half

CHECKS = ("rounding-decides-choice",)

_LEAST_ROWS, _LEAST_SHARE = 3, 0.05
# Scores that lie around zero have some 50 numbers of bfloat16 to their standard deviation.
_FEW_NUMBERS = 16


def check(facts: Facts) -> Iterator[Candidate]:
    for node_id, ties in facts.evidence.ties.items():
        is_coarse = ties.spread < _FEW_NUMBERS * ties.spacing
        if not (is_coarse and ties.tied >= max(_LEAST_ROWS, _LEAST_SHARE * ties.rows)):
            continue
        choice = facts.by_id[node_id]
        rounding, dtype = _rounding_behind(facts, choice), choice.inputs[0].dtype
        if not rounding:
            continue
        yield Candidate(
            CHECKS[0],
            "note",
            f"In {percent(ties.tied / ties.rows)} of the rows, {facts.at(choice)} finds equal scores at its cut, and "
            f"picks by position. {dtype} numbers are {figure(ties.spacing)} apart there, and the scores of a row "
            f"spread over only {figure(ties.spread)}.",
            "Keep the scores in float32 until the choice is made, and convert only those that were chosen.",
            [*rounding[:1], choice, *rounding[1:]],
            covers={choice.id, *(node.id for node in rounding)},
            to_try=in_float32([*rounding, choice]),
            if_harmed="warning",
            weight=2.0**62,
        )


def _rounding_behind(facts: Facts, choice: Node) -> list[Node]:
    """The half-precision ops that made the scores, the last first, back to a product or to a cast from float32."""

    def goes_on(node: Node) -> bool:
        return is_half(node) and base(node) not in MATRIX_OPS and not node.reason

    return [
        node for node in facts.upstream(choice.inputs[:1], goes_on, most=8) if is_half(node) and node.kind != "view"
    ]
