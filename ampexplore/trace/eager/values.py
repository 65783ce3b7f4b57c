"""Follows tensors from the op that made them to the ops that read them, without keeping any alive."""

from __future__ import annotations

import weakref

import torch

from ...model.dtypes import name_of
from ...model.graph import Node, Value
from ..compat import C, storage_of
from ..ops import Op
from .ranges import Ranges, is_of_plain_kind


class _Memory(weakref.ref[torch.UntypedStorage]):
    """A storage, which views share.

    - `writes` counts the writes to it, and `latest` is the value that the last one left.
    - `fresh`: a recorded op allocated it.
    - `blank`: no op has filled it since `empty`, so it may hold stale NaNs.
    - `exposed`: NumPy or a kernel has its address.
    """

    latest: Value
    fresh = blank = exposed = False
    writes = 0


class _Seen(weakref.ref[torch.Tensor]):
    """A tensor, which had `value` after so many `writes` to its memory. `view` is the op that made it as one."""

    value: Value
    memory: _Memory | None
    writes = 0
    view: Node | None = None
    fresh = False  # For a tensor that has no storage of its own.


_plain_key_sets: dict[int, bool] = {}


def _is_plain(tensor: torch.Tensor) -> bool:
    """A dense tensor with real values and no subclass. Its dispatch keys tell that faster than its attributes."""
    if type(tensor) is not torch.Tensor:
        return False
    keys = C._dispatch_keys(tensor).raw_repr()
    if (answer := _plain_key_sets.get(keys)) is None:
        answer = _plain_key_sets[keys] = is_of_plain_kind(tensor) and storage_of(tensor) is not None
    return answer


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
        self.has_blanks_or_rewritten_views = False
        self._tensors: dict[int, _Seen] = {}
        self._memories: dict[int, _Memory] = {}

    def read_all(self, tensors: list[torch.Tensor]) -> list[Value]:
        """`read` for each. `has_blanks_or_rewritten_views` is about these tensors afterwards."""
        values, unusual = [], False
        for tensor in tensors:
            seen = self._tensors.get(id(tensor))
            if seen and (memory := seen.memory) and seen.writes == memory.writes and seen() is tensor:
                values.append(seen.value)
                unusual = unusual or memory.blank or (memory.writes > 0 and seen.view is not None)
            else:
                values.append(self.read(tensor))
                unusual = unusual or values[-1].producer is not None
        self.has_blanks_or_rewritten_views = unusual
        return values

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
        if memory and _is_all_of(memory, tensor, value) and self.ranges.has(memory.latest):
            self.ranges.share(memory.latest, value)
        elif not (memory and memory.blank):
            self.ranges.measure(tensor, value)
        self._remember(tensor, value, memory)
        return value

    def made(self, op: Op, node: Node, tensor: torch.Tensor, is_written: bool = False) -> Value:
        """The value of one result of an op."""
        value = describe_tensor(tensor, node.id)
        was_known = self._seen(tensor) is not None
        memory = self._memory(tensor)
        is_new = memory is None and not was_known and op.kind != "view" and not is_written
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
        if op.rearranges and node.inputs:
            self.ranges.share(node.inputs[0], value)
        elif not blank:
            self.ranges.measure(tensor, value)
        memory = self._remember(tensor, value, memory, node if op.kind == "view" else None)
        self._tensors[id(tensor)].fresh |= is_new
        if memory:
            memory.fresh |= is_new
            memory.blank |= blank
        return value

    def made_plainly(self, op: Op, node: Node, tensor: torch.Tensor) -> Value:
        """A quicker `made` for the one result of a plain caller's op that writes nothing."""
        if op.kind == "view" or op.allocates or not _is_plain(tensor):
            return self.made(op, node, tensor)
        storage = tensor.untyped_storage()
        if (memory := self._memories.get(id(storage))) is not None and memory() is storage:
            return self.made(op, node, tensor)
        device = "cpu" if tensor.is_cpu else name_of(tensor.device)
        value = Value(name_of(tensor.dtype), tuple(tensor.shape), device, node.id)
        memory = self._memories[id(storage)] = _Memory(storage)
        memory.latest, memory.fresh = value, True
        seen = self._tensors[id(tensor)] = _Seen(tensor)
        seen.value, seen.memory = value, memory
        if not (op.copies and node.inputs and self.ranges.follow_copy(node.inputs[0], value)):
            self.ranges.measure(tensor, value, True)
        return value

    def undisturbed(self, tensor: torch.Tensor) -> _Seen | None:
        """What is known of a measured tensor, if only the op that made it has touched its memory."""
        seen = self._tensors.get(id(tensor))
        if seen and (memory := seen.memory) and not (memory.writes or memory.exposed) and seen() is tensor:
            return seen if self.ranges.has(seen.value) else None
        return None

    def viewed(self, source: _Seen, node: Node, tensor: torch.Tensor) -> Value:
        """A quicker `made` for a view of all the elements of an `undisturbed` tensor."""
        whole = source.value
        seen = self._tensors[id(tensor)] = _Seen(tensor)
        seen.value = value = Value(whole.dtype, tuple(tensor.shape), whole.device, node.id)
        seen.memory, seen.view = source.memory, node
        self.ranges.share(whole, value)
        return value

    def is_fresh(self, tensor: torch.Tensor) -> bool:
        """Whether a recorded op allocated a tensor's memory."""
        if storage_of(tensor) is None:
            return bool((seen := self._seen(tensor)) and seen.fresh)
        return bool((memory := self._memory(tensor)) and memory.fresh)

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

    def written_later(self, tensor: torch.Tensor) -> None:
        """A collective is still filling this tensor, so whoever reads it next measures it again."""
        if memory := self._memory(tensor):
            memory.writes += 1
            memory.blank = False

    def forget(self, tensor: torch.Tensor) -> None:
        self._tensors.pop(id(tensor), None)

    def _seen(self, tensor: torch.Tensor) -> _Seen | None:
        seen = self._tensors.get(id(tensor))
        return seen if seen and seen() is tensor else None

    def _memory(self, tensor: torch.Tensor) -> _Memory | None:
        storage = storage_of(tensor)
        memory = self._memories.get(id(storage))
        return memory if memory and memory() is storage else None

    def _remember(
        self, tensor: torch.Tensor, value: Value, memory: _Memory | None, view: Node | None = None
    ) -> _Memory | None:
        if memory is None and (storage := storage_of(tensor)) is not None:
            memory = self._memories[id(storage)] = _Memory(storage)
            memory.latest = value
        if (seen := self._seen(tensor)) is None:
            seen = self._tensors[id(tensor)] = _Seen(tensor)
        seen.value, seen.memory, seen.writes = value, memory, memory.writes if memory else 0
        seen.view = view or seen.view
        return memory


def _is_all_of(memory: _Memory, tensor: torch.Tensor, value: Value) -> bool:
    """Whether a tensor is just what the op that allocated its memory returned."""
    if not memory.fresh or memory.writes or memory.exposed or not _is_plain(tensor):
        return False
    first = memory.latest
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return is_whole and (first.dtype, first.numel) == (value.dtype, value.numel)


def _differ(a: Value, b: Value) -> bool:
    measured = a.nonfinite is not None and b.nonfinite is not None
    return measured and (a.low, a.high, a.nonfinite) != (b.low, b.high, b.nonfinite)
