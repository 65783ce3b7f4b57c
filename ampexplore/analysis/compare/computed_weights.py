"""Weights that one side computes at each call, as under `weight_norm` or pruning, and that the other side stores.

What such a weight is made from can hold the very numbers of the stored one: the direction of a new `weight_norm` does.
The two are then paired by their numbers, although their gradients and updates have other meanings.
"""

from __future__ import annotations

from .origins import is_shared
from .pairing import Pairing
from .side import Side


def lookalikes(pairings: tuple[Pairing, Pairing]) -> dict[str, set[int]]:
    """By each side's letter, the weights that equal one of the other side and play another part there.

    Two weights of one name are never among them, since a user expects them to get the same gradient.
    """
    found: dict[str, set[int]] = {"a": set(), "b": set()}
    for pairing in pairings:
        x, y = pairing.x, pairing.y
        for index, match in pairing.leaves.items():
            value = x.values[index]
            if value.role != "parameter" or value.name == y.values[match.other].name:
                continue
            is_stored_only_there = match.other in y.used_as_stored and index not in x.used_as_stored
            if is_stored_only_there and _is_combined_with_a_stranger(pairing, index):
                found[x.letter].add(index)
                found[y.letter].update(y.owners(match.rows))
    return found


def _is_combined_with_a_stranger(pairing: Pairing, weight: int) -> bool:
    """Whether a weight is combined with one that the other side lacks, before it meets any input."""
    side = pairing.x
    made_from_it = {weight}
    for index, value in enumerate(side.values):
        if not side.from_input[index] and made_from_it.intersection(value.operands):
            made_from_it.add(index)
    ingredients = side.behind(list(made_from_it), lambda _: False)
    stored = (index for index in ingredients if side.values[index].role in ("parameter", "buffer"))
    return any(not is_shared(pairing, index) for index in stored)


def holds_computed_weight(side: Side, change: int) -> bool:
    """Whether a changed tensor is only an attribute in which each call leaves the weight that it has computed."""
    value = side.values[change]
    if value.name in side.read or not value.operands:
        return False
    return all(side.from_weights[operand] and not side.from_input[operand] for operand in value.operands)
