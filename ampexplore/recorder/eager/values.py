"""Follows tensors from the op that made them to the ops that read them, without keeping any alive."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ...model.dtypes import name_of
from ...model.graph import Value
from ...runtime.internals.dispatcher import keys_of
from ...runtime.internals.modes import count_dispatch_modes, torch_dispatch_off
from ...runtime.internals.ops import Op
from ...runtime.internals.storage import storage_of
from ...runtime.stats.ranges import Ranges, has_plain_values, is_of_plain_kind


class _Memory(weakref.ref[torch.UntypedStorage]):
    """A storage, which views share.

    - `writes` counts the writes to it, and `latest` is the value that the last one left.
    - `fresh`: a recorded op allocated it.
    - `blank`: no op has filled it since `empty`, so it may hold stale NaNs.
    - `exposed`: NumPy or a kernel has its address.
    - `scratch`: it is a kernel's own note for its backward, which is never measured.
    """

    latest: Value
    fresh = blank = exposed = scratch = False
    writes = 0


class _SeenTensor(weakref.ref[torch.Tensor]):
    """A tensor, which had `value` after so many `writes` to its memory. `view` is the id of the view op behind it."""

    value: Value
    memory: _Memory | None
    writes = 0
    view: str | None = None
    fresh = False  # For a tensor that has no storage of its own.


_NARROWING_VIEWS = ("expand", "slice")  # With an unchanged shape, they have all the same elements.
_plain_key_sets: dict[int, str] = {}


def _plain_device_type(tensor: torch.Tensor) -> str:
    """ "" unless it is dense, real and of no subclass. Its dispatch keys tell that faster than its attributes."""
    if type(tensor) is not torch.Tensor:
        return ""
    keys = keys_of(tensor).raw_repr()
    if (answer := _plain_key_sets.get(keys)) is None:
        is_plain = is_of_plain_kind(tensor) and storage_of(tensor) is not None
        answer = _plain_key_sets[keys] = tensor.device.type if is_plain else ""
    return answer


def describe_tensor(tensor: torch.Tensor, producer: str | None = None) -> Value:
    if tensor.is_nested and tensor.layout is torch.strided:
        shape: tuple[int | str, ...] = (tensor.size(0), *["ragged"] * (tensor.dim() - 1))
    else:
        shape = tuple([size if type(size) is int else str(size) for size in tensor.shape])
    return Value(name_of(tensor.dtype), shape, name_of(tensor.device), producer)


class Values:
    """`outside` lists the tensors that no recorded op made. Holding others would make autograd copy them."""

    def __init__(self, device: str) -> None:
        self.ranges = Ranges(device)
        self.outside: list[tuple[weakref.ref[torch.Tensor], Value]] = []
        self.has_blanks_or_rewritten_views = False
        self._tensors: dict[int, _SeenTensor] = {}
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
        elif not (memory and (memory.blank or memory.scratch)):
            self.ranges.measure(tensor, value)
        self._remember(tensor, value, memory)
        return value

    def made(
        self,
        op: Op,
        node_id: str,
        tensor: torch.Tensor,
        inputs: list[Value],
        operands: list[torch.Tensor],
        is_written: bool = False,
        is_readable: bool = True,
    ) -> Value:
        """The value of one result of an op. Nearly every op ends here, so the usual case takes few calls."""
        storage: Any
        is_plain = _plain_device_type(tensor)
        if is_plain:
            storage = tensor.untyped_storage()
            device = "cpu" if is_plain == "cpu" else name_of(tensor.device)
            value = Value(name_of(tensor.dtype), tuple(tensor.shape), device, node_id)
        else:
            storage, value = storage_of(tensor), describe_tensor(tensor, node_id)
        seen, memory = self._tensors.get(id(tensor)), self._memories.get(id(storage))
        is_unknown = seen is None or seen() is not tensor
        if seen is None or is_unknown:
            seen = self._tensors[id(tensor)] = _SeenTensor(tensor)
        if memory is None or memory() is not storage:
            seen.fresh = seen.fresh or (is_unknown and op.kind != "view" and not is_written)
            memory = None if storage is None else _Memory(storage)
            if memory:
                self._memories[id(storage)] = memory
                memory.latest, memory.fresh = value, seen.fresh
                memory.blank = op.allocates and value.numel != 0
        elif is_written:
            memory.writes += 1
            memory.latest = value
            if op.allocates:
                memory.blank = memory.blank or inputs[0].numel != value.numel
            elif op.overwrites and tensor.nbytes >= tensor.untyped_storage().nbytes():
                memory.blank = False
        seen.value, seen.memory, seen.writes = value, memory, memory.writes if memory else 0
        if op.kind == "view":
            seen.view = node_id
            if inputs and (op.rearranges or (op.base in _NARROWING_VIEWS and value.shape == inputs[0].shape)):
                self.ranges.share(inputs[0], value)
                return value
        if (
            op.allocates
            or not is_readable
            or (memory and (memory.scratch or (memory.blank and not (op.overwrites and is_written))))
        ):
            return value
        # FSDP frees the memory under its tensors, and makes views of them meanwhile.
        if is_plain and not count_dispatch_modes() and (seen.fresh or storage.nbytes()):
            self._measure(op, tensor, value, inputs, operands)
        elif has_plain_values(tensor):
            with torch_dispatch_off():
                self._measure(op, tensor, value, inputs, operands)
        return value

    def _measure(
        self, op: Op, tensor: torch.Tensor, value: Value, inputs: list[Value], operands: list[torch.Tensor]
    ) -> None:
        if op.copies and inputs:
            self.ranges.measure_copy(operands[0], inputs[0], tensor, value)
        else:
            self.ranges.measure_plain(tensor, value)

    def undisturbed(self, tensor: torch.Tensor) -> _SeenTensor | None:
        """What is known of a measured tensor, if only the op that made it has touched its memory."""
        seen = self._tensors.get(id(tensor))
        if seen and (memory := seen.memory) and not (memory.writes or memory.exposed) and seen() is tensor:
            return seen if self.ranges.has(seen.value) else None
        return None

    def viewed(self, source: _SeenTensor, node_id: str, tensor: torch.Tensor) -> Value:
        """A quicker `made` for a view of all the elements of an `undisturbed` tensor."""
        whole = source.value
        seen = self._tensors[id(tensor)] = _SeenTensor(tensor)
        seen.value = value = Value(whole.dtype, tuple(tensor.shape), whole.device, node_id)
        seen.memory, seen.view = source.memory, node_id
        self.ranges.share(whole, value)
        return value

    def is_fresh(self, tensor: torch.Tensor) -> bool:
        """Whether a recorded op allocated a tensor's memory."""
        if storage_of(tensor) is None:
            return bool((seen := self._seen(tensor)) and seen.fresh)
        return bool((memory := self._memory(tensor)) and memory.fresh)

    def current(self, tensor: torch.Tensor) -> Value | None:
        """A tensor's value, if it is known and its memory has not been written since."""
        seen = self._seen(tensor)
        return seen.value if seen and (seen.memory is None or seen.writes == seen.memory.writes) else None

    def crossed(self, tensor: torch.Tensor, node_id: str) -> tuple[Value, bool]:
        """The value of a result at a custom op's boundary, and whether the recorded ops may account for it."""
        seen, memory = self._seen(tensor), self._memory(tensor)
        explained = (seen or memory) is not None and not (memory and (memory.blank or memory.exposed))
        if memory and not explained:
            memory.writes += 1
            memory.blank = memory.exposed = False
        value = self.measured_again(tensor, node_id)
        if memory and not explained:
            memory.latest = value
        return value, explained

    def measured_again(self, tensor: torch.Tensor, node_id: str) -> Value:
        value, memory = describe_tensor(tensor, node_id), self._memory(tensor)
        if not (memory and memory.scratch):
            self.ranges.measure(tensor, value)
        self._remember(tensor, value, memory)
        return value

    def maker(self, tensor: torch.Tensor) -> str | None:
        """The id of the node that made or last wrote a tensor."""
        value = self.latest(tensor)
        return value.producer if value else None

    def latest(self, tensor: torch.Tensor) -> Value | None:
        """A tensor's current value, or else that of the tensor which made or last wrote its memory."""
        if value := self.current(tensor):
            return value
        memory = self._memory(tensor)
        return memory.latest if memory else None

    def rewritten_view(self, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> str | None:
        """The id of the op behind the one view among these whose memory has been, or is being, written."""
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

    def is_exposed(self, tensor: torch.Tensor) -> bool:
        seen = self._seen(tensor)
        return bool(seen and seen.memory and seen.memory.exposed)

    def version(self, tensor: torch.Tensor) -> tuple[object, int]:
        """It changes with any write to a tensor, also through `.data`, which moves no version counter of torch's."""
        memory = self._memory(tensor)
        return memory, memory.writes if memory else 0

    def last_writer(self, tensor: torch.Tensor) -> str | None:
        memory = self._memory(tensor)
        return memory.latest.producer if memory and memory.writes else None

    def written_later(self, tensor: torch.Tensor) -> None:
        """A collective is still filling this tensor, so whoever reads it next measures it again."""
        if memory := self._memory(tensor):
            memory.writes += 1
            memory.blank = False

    def never_measure(self, tensor: torch.Tensor) -> None:
        if memory := self._memory(tensor):
            memory.scratch = True

    def forget(self, tensor: torch.Tensor) -> None:
        self._tensors.pop(id(tensor), None)

    def _seen(self, tensor: torch.Tensor) -> _SeenTensor | None:
        seen = self._tensors.get(id(tensor))
        return seen if seen and seen() is tensor else None

    def _memory(self, tensor: torch.Tensor) -> _Memory | None:
        storage = storage_of(tensor)
        memory = self._memories.get(id(storage))
        return memory if memory and memory() is storage else None

    def _remember(self, tensor: torch.Tensor, value: Value, memory: _Memory | None) -> None:
        if memory is None and (storage := storage_of(tensor)) is not None:
            memory = self._memories[id(storage)] = _Memory(storage)
            memory.latest = value
        if (seen := self._seen(tensor)) is None:
            seen = self._tensors[id(tensor)] = _SeenTensor(tensor)
        seen.value, seen.memory, seen.writes = value, memory, memory.writes if memory else 0


def _is_all_of(memory: _Memory, tensor: torch.Tensor, value: Value) -> bool:
    """Whether a tensor is just what the op that allocated its memory returned."""
    if not memory.fresh or memory.writes or memory.exposed or not _plain_device_type(tensor):
        return False
    first = memory.latest
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return is_whole and (first.dtype, first.numel) == (value.dtype, value.numel)
