"""Follows tensors from the op that made them to the ops that read them, without keeping any alive."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from ..model.dtypes import name_of
from ..model.graph import Node, Value
from .compat import storage_of
from .ops import Op
from .ranges import Ranges


@dataclass(slots=True)
class _Memory:
    """A storage, which views share.

    - `writes` counts the writes to it, and `latest` is the value that the last one left.
    - `blank`: no op has filled it since `empty`, so it may hold stale NaNs.
    - `exposed`: NumPy or a kernel has its address.
    """

    ref: weakref.ref[Any]
    latest: Value
    writes: int = 0
    blank: bool = False
    exposed: bool = False


@dataclass(slots=True)
class _Seen:
    ref: weakref.ref[torch.Tensor]
    value: Value
    memory: _Memory | None
    writes: int
    view: Node | None  # The op that made this tensor as a view of another.


def describe_tensor(tensor: torch.Tensor, producer: str | None = None) -> Value:
    if tensor.is_nested and tensor.layout is torch.strided:
        shape: tuple[int | str, ...] = (tensor.size(0), *["ragged"] * (tensor.dim() - 1))
    else:
        shape = tuple([size if type(size) is int else str(size) for size in tensor.shape])
    return Value(name_of(tensor.dtype), shape, name_of(tensor.device), producer)


class Values:
    """`outside` lists the tensors that no recorded op made. Holding others would make autograd copy them."""

    def __init__(self) -> None:
        self.ranges = Ranges()
        self.outside: list[tuple[weakref.ref[torch.Tensor], Value]] = []
        self._tensors: dict[int, _Seen] = {}
        self._memories: dict[int, _Memory] = {}

    def read(self, tensor: torch.Tensor) -> Value:
        seen = self._seen(tensor)
        if seen and (seen.memory is None or seen.memory.writes == seen.writes):
            return seen.value
        # An alias that no op made, such as `.data`, or a view whose memory has since been written.
        value = describe_tensor(tensor)
        memory = seen.memory if seen else self._memory(tensor)
        if memory:
            value.producer = memory.latest.producer
        if value.producer is None or (seen and seen.value.producer is None):
            self.outside.append((weakref.ref(tensor), value))
        if not (memory and memory.blank):
            self.ranges.measure(tensor, value)
        self._remember(tensor, value, memory)
        return value

    def made(self, op: Op, node: Node, tensor: torch.Tensor, is_written: bool) -> Value:
        """The value of one result of an op."""
        value = describe_tensor(tensor, node.id)
        memory = self._memory(tensor)
        if memory is None:
            blank = op.allocates
        elif is_written:
            memory.writes += 1
            memory.latest = value
            if op.allocates:
                memory.blank = memory.blank or node.inputs[0].numel != value.numel
            elif op.overwrites and tensor.nbytes >= tensor.untyped_storage().nbytes():
                memory.blank = False
            blank = memory.blank and (op.allocates or not op.overwrites)
        else:
            blank = memory.blank
        if op.kind == "view" and node.inputs and _same_elements(op, node.inputs[0], value):
            self.ranges.share(node.inputs[0], value)
        elif not blank:
            self.ranges.measure(tensor, value)
        memory = self._remember(tensor, value, memory, node if op.kind == "view" else None)
        if memory and blank:
            memory.blank = True
        return value

    def crossed(self, tensor: torch.Tensor, node: Node) -> tuple[Value, bool]:
        """The value of a result at a custom op's boundary, and whether the recorded ops account for it."""
        seen, memory = self._seen(tensor), self._memory(tensor)
        value = describe_tensor(tensor, node.id)
        self.ranges.measure(tensor, value)
        explained = (seen or memory) is not None and not (memory and (memory.blank or memory.exposed))
        if explained and seen and (memory is None or seen.writes == memory.writes):
            explained = not _differ(seen.value, value)
        if memory and not explained:
            memory.writes += 1
            memory.latest, memory.blank, memory.exposed = value, False, False
        self._remember(tensor, value, memory)
        return value, explained

    def maker(self, tensor: torch.Tensor) -> str | None:
        """The id of the node that made or last wrote a tensor."""
        seen = self._seen(tensor)
        if seen and (seen.memory is None or seen.memory.writes == seen.writes):
            return seen.value.producer
        memory = self._memory(tensor)
        return memory.latest.producer if memory else None

    def rewritten_view(self, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> Node | None:
        """The op behind the one view among these whose memory has been, or is being, written."""
        views = [
            seen.view
            for tensor in tensors
            if (seen := self._seen(tensor)) and seen.view and seen.memory
            if seen.memory.writes or any(tensor is other for other in written)
        ]
        return views[0] if len(set(views)) == 1 else None

    def is_blank(self, tensor: torch.Tensor) -> bool:
        seen = self._seen(tensor)
        return bool(seen and seen.memory and seen.memory.blank)

    def expose(self, tensor: torch.Tensor) -> None:
        self.read(tensor)
        if memory := self._memory(tensor):
            memory.exposed = True

    def written_unseen(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor whose address got out is no longer what the recorded ops left."""
        seen = self._seen(tensor)
        if not (seen and seen.memory and seen.memory.exposed):
            return False
        now = describe_tensor(tensor)
        self.ranges.measure(tensor, now)
        return seen.memory.blank or _differ(self.read(tensor), now)

    def forget(self, tensor: torch.Tensor) -> None:
        self._tensors.pop(id(tensor), None)

    def _seen(self, tensor: torch.Tensor) -> _Seen | None:
        seen = self._tensors.get(id(tensor))
        return seen if seen and seen.ref() is tensor else None

    def _memory(self, tensor: torch.Tensor) -> _Memory | None:
        storage = storage_of(tensor)
        memory = self._memories.get(id(storage))
        return memory if memory and memory.ref() is storage else None

    def _remember(
        self, tensor: torch.Tensor, value: Value, memory: _Memory | None, view: Node | None = None
    ) -> _Memory | None:
        if memory is None and (storage := storage_of(tensor)) is not None:
            memory = self._memories[id(storage)] = _Memory(weakref.ref(storage), value)
        if view is None and (seen := self._seen(tensor)):
            view = seen.view
        writes = memory.writes if memory else 0
        self._tensors[id(tensor)] = _Seen(weakref.ref(tensor), value, memory, writes, view)
        return memory


_REARRANGERS = frozenset(
    "view _unsafe_view _reshape_alias t transpose permute squeeze unsqueeze detach alias lift_fresh".split()
)


def _same_elements(op: Op, source: Value, view: Value) -> bool:
    return op.base in _REARRANGERS and source.dtype == view.dtype


def _differ(a: Value, b: Value) -> bool:
    measured = a.nonfinite is not None and b.nonfinite is not None
    return measured and (a.low, a.high, a.nonfinite) != (b.low, b.high, b.nonfinite)
