"""What one FX node says about itself: its operator, its tensors and its line."""

from __future__ import annotations

import operator
import re
from functools import cache
from typing import Any

import torch
from torch import fx

from ...model.graph import NodeKind, Site
from ...model.repair import PASTED_FRAMES
from ...runtime.internals import frames
from ...runtime.internals.dispatcher import has_any_kernel
from ...runtime.internals.ops import HigherOrderOperator, OpOverload, OpOverloadPacket, describe, tensors_among
from ...runtime.internals.storage import storage_id
from ..eager.calls import call_name

_CONVERSIONS = frozenset("to type type_as float double half bfloat16 long int bool copy_ setitem".split())
# Python's operators, under the names by which eager mode knows them.
_OPERATORS = {"truediv": "div", "floordiv": "floordiv", "mod": "remainder", "and_": "and", "or_": "or"}
_IN_PLACE = {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "ipow": "pow_"}


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return tensors_among([example(node)])


def operand_nodes(node: fx.Node) -> list[fx.Node]:
    """With repeats, unlike `all_input_nodes`."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def is_unpacking(node: fx.Node) -> bool:
    """Whether it picks one part of another node's tuple."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and isinstance(example(source), (tuple, list))


def op_name(node: fx.Node) -> str:
    target: Any = node.target
    if node.op in ("placeholder", "get_attr"):
        return node.op
    if node.op == "call_method":
        return f"Tensor.{target}"
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if isinstance(target, (str, OpOverload, OpOverloadPacket)):
        return str(target)
    module = (getattr(target, "__module__", None) or "").lstrip("_")
    return torch.overrides.resolve_name(target) or f"{module}.{getattr(target, '__name__', target)}".lstrip(".")


def written_name(node: fx.Node) -> str:
    """The name that the eager stage would give this call."""
    if node.target is getattr:
        return str(node.args[1])
    name = node.target.strip("_") if isinstance(node.target, str) and node.target.startswith("__") else None
    name = name or (node.target if isinstance(node.target, str) else call_name(node.target))
    return _OPERATORS.get(name) or _IN_PLACE.get(name) or name


def kind_of(node: fx.Node) -> NodeKind:
    if is_unpacking(node) or node.target is getattr:
        return "view"
    if isinstance(node.target, OpOverload):
        op = describe(node.target)
        return "opaque" if op.foreign else op.kind
    name = written_name(node)
    sources = {_memory(t) for operand in node.all_input_nodes for t in tensors_of(operand)}
    results = {_memory(tensor) for tensor in tensors_of(node)}
    shares = results and results <= sources
    if shares and not name.endswith("_") and not node.kwargs.get("inplace") and "out" not in node.kwargs:
        return "view"
    return "cast" if name in _CONVERSIONS else "op"


def _memory(example: torch.Tensor) -> int:
    try:
        return storage_id(example.untyped_storage())
    except (RuntimeError, NotImplementedError):  # Sparse, or wrapped by functorch.
        return id(example)


def promotes(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        op = describe(node.target)
        return op.promotes and op.base != "convert_element_type"
    return _name_promotes(written_name(node))


@cache
def _name_promotes(name: str) -> bool:
    packet = getattr(torch.ops.aten, {"floordiv": "floor_divide", "concat": "cat"}.get(name, name), None)
    if not isinstance(packet, OpOverloadPacket):
        return False
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    return any(describe(op).promotes for op in overloads if has_any_kernel(op.name()))


def names_dtype(node: fx.Node) -> bool:
    return any(isinstance(argument, torch.dtype) for argument in (*node.args, *node.kwargs.values()))


def stack_of(node: fx.Node) -> list[tuple[str, int]]:
    """The files and lines that were running when it was traced, the innermost first."""
    stack = re.findall(r'^\s*File "(.*)", line (\d+)(?:, in (\w+))?', node.meta.get("stack_trace") or "", re.MULTILINE)
    return [(file, int(line)) for file, line, name in reversed(stack) if name not in PASTED_FRAMES]


def sites(node: fx.Node) -> tuple[Site | None, Site | None]:
    return frames.pick_sites(stack_of(node))
