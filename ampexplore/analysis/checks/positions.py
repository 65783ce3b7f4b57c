"""Positions, indices and angles in half precision: values that need every digit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...model.dtypes import HALVES, spacing
from ...model.graph import Node, Value, position
from ...model.op_names import COMPARISONS, MOVES, SCALINGS, SHIFTS, TO_WHOLE_NUMBERS
from ..compute import read_values
from ..words import figure
from . import built, errors
from .facts import Candidate, Facts, base, floats, in_float32, is_half
from .rounding import was_upcast

CHECKS = ("positions-in-half",)

_PERIODIC = frozenset("sin cos tan polar".split())
_SCALING = SCALINGS | {"mm", "bmm"}  # A table of angles is an outer product.
# An error in an operand of these is an error of about the same size in the result.
_SHIFTING = MOVES | SHIFTS | TO_WHOLE_NUMBERS | {"clamp"}
_COMPARING = COMPARISONS | {"eq", "ne", "sub"}
_LEAST_SIZE = 64
_LONGEST_PATH = 40


def check(facts: Facts) -> Iterator[Candidate]:
    explained: set[Node] = set()
    forward = [node for node in facts.nodes if node.call.phase == "forward" and node.outputs]
    for node in forward:
        if candidate := _coarse_operand(facts, node):
            explained.update(candidate.nodes)
            yield candidate
    for node in forward:
        if node not in explained and (moved := _whole_numbers_moved(facts, node)):
            yield _merged_neighbours(facts, node, moved)


def _is_linear(node: Node) -> bool:
    return node.kind != "op" or base(node) in _SCALING or base(node) in _SHIFTING


def _whole_numbers_moved(facts: Facts, node: Node) -> float:
    """By how much a node has rounded positions or counts, at most."""
    if not is_half(node):
        return 0.0
    result, scalars, step = node.outputs[0], facts.scalars(node), 1.0
    if base(node) == "arange":
        size, step = result.max_abs or scalars.get("end", 0.0), abs(scalars.get("step", 1.0))
    elif base(node) == "cumsum" and (node.inputs[0].low, node.inputs[0].high) == (1, 1):
        size = result.max_abs or 0
    elif node.promotes and (whole := [value for value in node.inputs if value.dtype.startswith("int")]):
        size = whole[0].max_abs or 0
    else:
        return facts.evidence.whole.get(node.id, 0.0)
    gap = spacing(max(size - step, 0), result.dtype)
    return gap / 2 if gap > step else 0.0


def _merged_neighbours(facts: Facts, node: Node, moved: float) -> Candidate:
    """A count may well be rounded. Positions that are compared with each other, or returned, may not."""
    result, readers = node.outputs[0], list(facts.downstream(node, _is_linear, most=12))
    copies = {node.id}
    for reader in readers:
        if (reader.kind != "op" or base(reader) in MOVES) and copies.intersection(reader.reads):
            copies.add(reader.id)
    compared = any(_compares(reader, copies) for reader in readers)
    from_integers = not floats(node.inputs)
    returned = from_integers and any(output.node_id in copies for output in facts.evidence.outputs)
    return Candidate(
        "positions-in-half",
        "warning" if compared or returned or base(node) == "arange" else "note",
        f"{facts.name(node)} puts whole numbers{f' of up to {figure(result.max_abs)}' if result.max_abs else ''} in "
        f"{result.dtype}, which moves some by {figure(moved)}: neighbours become equal.",
        "Keep positions, indices and counts as integers or in float32.",
        [node],
        covers={node.id, *(reader.id for reader in readers)},
        to_try=in_float32([node]),
        if_harmed="error",
    )


def _compares(reader: Node, copies: set[str]) -> bool:
    """Whether an op compares positions with each other. For `eq`, which must be exact, one side is enough."""
    among_operands = sum(value.producer in copies for value in reader.inputs)
    needed = 1 if base(reader) == "eq" else 2
    return base(reader) in _COMPARING and among_operands >= needed


def _coarse_operand(facts: Facts, reader: Node) -> Candidate | None:
    """Starts from an op that needs every digit, and walks back to where the digits went."""
    is_index = reader.kind == "cast" and reader.outputs[0].dtype in ("int64", "int32")
    if not (is_index or base(reader) in _PERIODIC) or not floats(reader.inputs):
        return None
    operand = floats(reader.inputs)[-1]
    size = operand.max_abs or 0
    if size < _LEAST_SIZE:
        return None
    path = _contributors(facts, operand)
    found = _first_rounding(facts, path)
    if found is None:
        return None
    cause, value = found
    gap = spacing(size, value.dtype)
    harmful_gap, what, unit = (2, "indices", "") if is_index else (1, "angles", " rad")
    if gap < harmful_gap:
        return None
    harm = (
        f"{facts.at(reader)} gets {what} of up to {figure(size)}, which are off by as much as {figure(gap / 2)}{unit}"
    )
    check, fix = "positions-in-half", "Keep positions, and all that is computed from them, in float32 up to this use."
    if value.producer is None:
        stored = "has been through" if built.rounding_of(facts, value) else "is stored in"
        message = f"The buffer {value.name} {stored} {value.dtype}, and converting it back restores nothing: {harm}."
        fix = f"Compute {value.name} in float32 where it is used, or convert the model without it."
    elif cause.listed:
        message = f"Autocast runs {cause.call.name} in {value.dtype}, whatever its operands are: {harm}."
        fix = errors.WITHOUT_AUTOCAST
        check = "upcast-undone" if was_upcast(facts, cause) else check
    else:
        message = f"{facts.name(cause)} rounds values of up to {figure(value.max_abs or 0)} to {value.dtype}: {harm}."
    rounding = [node for node in path if is_half(node)]
    failed = []
    if is_index and facts.failed and reader in facts.upstream(facts.failed.inputs, _is_linear):
        failed = [facts.failed]  # An index that was rounded up can be out of bounds.
    return Candidate(
        check,
        "warning",
        message,
        fix,
        list(dict.fromkeys([cause, *rounding, reader])),
        covers={node.id for node in (*path, reader, *failed)},
        to_try=in_float32(rounding) if rounding else None,
        if_harmed="error",
        if_unharmed="note" if is_index else None,
    )


def _contributors(facts: Facts, operand: Value) -> list[Node]:
    """The nodes whose relative error is the operand's. A small term beside a large one is not among them."""
    path = list(filter(None, [facts.maker(operand)]))
    for node in path:
        if _is_linear(node) and len(path) < _LONGEST_PATH:
            least = (node.outputs[0].max_abs or 0) / 4 if base(node) in _SHIFTING else 0
            makers = (facts.maker(value) for value in floats(read_values(node)) if (value.max_abs or 0) >= least)
            path += [maker for maker in dict.fromkeys(makers) if maker and maker not in path]
    return path


def _first_rounding(facts: Facts, path: list[Node]) -> tuple[Node, Value] | None:
    """The earliest rounding on a path of a value so large that it loses whole numbers.

    Failing that, the earliest of any value, and failing that, a buffer of rates that has been rounded.
    """
    rounding = [node for node in sorted(path, key=position) if is_half(node) and not _is_exact(facts, node)]
    coarse = [node for node in rounding if spacing(node.outputs[0].max_abs or 0, node.outputs[0].dtype) >= 1]
    if rounding:
        first = (coarse or rounding)[0]
        return first, first.outputs[0]
    for node in filter(_is_linear, path):
        for value in floats(node.inputs):
            if rates := _rounded_rates(facts, value):
                return node, rates
    return None


def _rounded_rates(facts: Facts, value: Value) -> Value | None:
    """If a value is a buffer of frequencies that has been in half precision, the value with that dtype."""
    is_rates = value.producer is None and value.role == "buffer" and (value.max_abs or 0) <= 1
    if not is_rates or value.low == value.high:
        return None
    if rounding := built.rounding_of(facts, value):
        value = replace(value, dtype=rounding.dtype)  # It may be stored in float32 again by now.
    return value if value.dtype in HALVES else None


def _is_exact(facts: Facts, node: Node) -> bool:
    if node.kind in ("view", "group") or base(node) in MOVES:
        return True
    if _whole_numbers_moved(facts, node):
        return False
    source = node.inputs[-1] if node.kind == "cast" else None
    if source and source.low is not None and source.high is not None:
        return source.low % 1 == source.high % 1 == 0 and (source.typical or 0) % 1 == 0
    return not floats(node.inputs) and base(node) != "linspace"
