"""Finds the memory that eager autograd keeps for backward.

Saved-tensor hooks would change what autograd does, so the graph is read just before the engine runs.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from ....analysis.cost import is_conversion
from ....analysis.words import listing, size
from ....model.dtypes import bits, is_float
from ....model.graph import WEIGHT_ROLES, Node, Role, SavedTensor, Stage, Value, position, position_of
from ....runtime.internals.autograd import function_of, in_backward, is_packed, saved_by
from ....runtime.internals.ops import tensors_among
from ....runtime.internals.storage import address_of, storage_of
from ..calls import Steps
from ..values import describe_tensor
from .base import Collector

_KEEPING_NOTHING = ("add_", "sub_", "copy_", "fill_", "zero_", "neg_")


@dataclass(slots=True)
class _FoundTensor:
    """`value` describes the tensor that is kept. `recorded` is the graph's own value for its memory."""

    saver: Node
    value: Value
    recorded: Value
    nbytes: int
    tensor: weakref.ref[torch.Tensor]


@dataclass(slots=True)
class _BackwardHoldings:
    """What one backward pass starts with.

    - `found`: by the address of the memory. `offloaded`: the sizes of what hooks have moved to the host.
    - `hooked`: the nodes whose tensors went through saved-tensor hooks, other than those of a checkpoint.
    - `hidden`: the nodes that wrote to a view. Autograd wraps their derivatives, and does not show what is inside.
    """

    found: dict[int, _FoundTensor] = field(default_factory=dict)
    offloaded: dict[int, int] = field(default_factory=dict)
    hooked: list[Node] = field(default_factory=list)
    hidden: list[Node] = field(default_factory=list)

    def rank(self) -> tuple[int, int]:
        return sum(one.nbytes for one in self.found.values()), len(self.hooked) + len(self.hidden)

    def notes(self) -> Iterator[str]:
        if self.offloaded:
            moved = size(sum(self.offloaded.values()))
            yield f"The saved bytes leave out {moved} that saved-tensor hooks have moved to the CPU."
        elif self.hooked:
            yield (
                "Saved-tensor hooks decide what backward keeps. The saved bytes count the tensors that the hooks "
                "returned here, and nothing that they hold in another way."
            )
        if self.hidden:
            yield (
                f"The saved bytes leave out whatever is kept for {listing([node.call.name for node in self.hidden])} "
                "in place on a view, which autograd does not show."
            )


class SavedCollector(Collector):
    """Of several backward passes, the one that starts with the most memory counts."""

    def hook(self, stack: ExitStack) -> None:
        self._largest = _BackwardHoldings()

    def on_backward(self, steps: Steps) -> None:
        if in_backward():  # A reentrant checkpoint: what it saves was recomputed just now.
            return
        with self.recorder.optional("Listing the tensors saved for backward"):
            self._largest = max(self._largest, self._survey(steps), key=_BackwardHoldings.rank)

    def _survey(self, steps: Steps) -> _BackwardHoldings:
        survey = _BackwardHoldings()
        savers = [(step, node) for step, known in steps.items() if (node := known.forward) and node.id]
        checkpoints: set[int] = set()
        for step, node in sorted(savers, key=lambda pair: position(pair[1])):
            if step.__class__.__name__ == "CopySlices" and node.short_op not in _KEEPING_NOTHING:
                survey.hidden.append(node)
            is_hooked = _is_hooked(step)
            if is_hooked:
                survey.hooked.append(node)
            for tensor in _held_by(step, checkpoints):
                if (key := address_of(tensor)) in survey.found or not (one := self._found(node, tensor)):
                    continue
                if is_hooked and one.value.device == "cpu" and node.device != "cpu":
                    survey.offloaded[key] = one.nbytes
                else:
                    survey.found[key] = one
        return survey

    def _found(self, saver: Node, tensor: torch.Tensor) -> _FoundTensor | None:
        storage, recorded = storage_of(tensor), self.recorder.values.latest(tensor)
        value = describe_tensor(tensor, recorded.producer if recorded else None)
        nbytes = value.nbytes or 0 if storage is None else storage.nbytes()
        if not nbytes or _is_python_number(value):
            return None
        return _FoundTensor(saver, value, recorded or value, nbytes, weakref.ref(tensor))

    def finish(self, stage: Stage) -> None:
        stage.kept, stage.kept_notes = [], list(self._largest.notes())
        found = list(self._largest.found.values())
        for one, in_float32 in zip(found, self._sizes_in_float32(found, stage.nodes), strict=True):
            name, role = self._name(one, stage.nodes)
            value = one.value
            stage.kept.append(SavedTensor(one.saver.id, value.dtype, value.shape, one.nbytes, name, role, in_float32))
        # A fused RNN keeps a workspace for backward, and its fake kernel gives an empty one.
        unsized = [one.saver.call.name for one in found if "_rnn" in one.saver.op]
        if unsized and self.run.program.settings.fake:
            stage.kept_notes.append(
                f"The saved bytes leave out the workspace of {listing(unsized)}, which may be most of them. "
                "Only the real kernel knows its size, so capture without fake=True."
            )
            stage.notes.append(stage.kept_notes[-1])

    def _sizes_in_float32(self, found: list[_FoundTensor], nodes: list[Node]) -> list[int]:
        """Without its cast, a tensor would be the one that it was cast from, which is kept once, or is a weight."""
        sources = [_behind(one.recorded, nodes) for one in found]
        keys = [
            _as_result(source, nodes) or source.name or self._name(one, nodes)[0] or source
            for one, (source, _) in zip(found, sources, strict=True)
        ]
        counted = {key for key, (_, is_cast) in zip(keys, sources, strict=True) if not is_cast}
        sizes = []
        for one, key, (source, is_cast) in zip(found, keys, sources, strict=True):
            if not is_cast:
                sizes.append(_widened(one.nbytes, one.value.dtype))
            elif source.role in WEIGHT_ROLES or key in counted:
                sizes.append(0)
            else:
                counted.add(key)
                sizes.append(_widened(source.nbytes or 0, source.dtype))
        return sizes

    def _name(self, found: _FoundTensor, nodes: list[Node]) -> tuple[str, Role]:
        """A cast of a named tensor has its name but not its role, since it is memory of its own."""
        value, is_copy = found.value, False
        if value.producer is None:
            tensor = found.tensor()
            return ("", "") if tensor is None else self.run.program.names.of(tensor)
        while not value.name and value.producer:
            node = nodes[position_of(value.producer)]
            if node.kind not in ("view", "cast") or len(node.inputs) != 1:
                break
            value, is_copy = node.inputs[0], is_copy or node.kind == "cast"
        return value.name, "" if is_copy or not value.name else value.role


def _behind(value: Value, nodes: list[Node]) -> tuple[Value, bool]:
    """The tensor that a value is a view or a conversion of, and whether there is a conversion on the way."""
    is_cast = False
    while value.producer:
        node = nodes[position_of(value.producer)]
        if len(node.inputs) != 1 or not (node.kind == "view" or _is_for_mixed_precision(node)):
            break
        value, is_cast = node.inputs[0], is_cast or node.kind == "cast"
    return value, is_cast


def _is_for_mixed_precision(node: Node) -> bool:
    """Whether it is a cast that float32 has no need of. One to or from float64 would still be made."""
    return is_conversion(node) and "float64" not in (node.inputs[-1].dtype, node.outputs[0].dtype)


def _as_result(value: Value, nodes: list[Node]) -> tuple[str, int] | None:
    """The id of the node that made a value, and which of its results that is. Dropout has its mask beside it."""
    if value.producer is None:
        return None
    results = nodes[position_of(value.producer)].outputs
    if value in results:
        return value.producer, results.index(value)
    alike = (at for at, result in enumerate(results) if (result.dtype, result.numel) == (value.dtype, value.numel))
    return value.producer, next(alike, 0)  # It is an alias that no op made.


def _widened(nbytes: int, dtype: str) -> int:
    return nbytes * max(32 // bits(dtype), 1) if is_float(dtype) else nbytes


def _is_python_number(value: Value) -> bool:
    return value.producer is None and value.shape == () and value.dtype in ("float64", "int64")


def _is_hooked(step: Any) -> bool:
    with suppress(RuntimeError):
        hooks = [getattr(saved, "unpack_hook", None) for saved in saved_by(step)]
        return any(unpack and not _is_checkpoints(unpack) for unpack in hooks)
    return False


def _held_by(step: Any, checkpoints: set[int]) -> Iterator[torch.Tensor]:
    """`checkpoints` has the ids of those that have been read, since many steps share one."""
    for saved in saved_by(step):
        with suppress(RuntimeError):
            yield from _within(saved, checkpoints)
    # Torch's own Functions stash only random state, which stays on the host.
    if (function := function_of(step)) and not function.__module__.startswith("torch."):
        yield from tensors_among(vars(step).values())


def _within(saved: Any, checkpoints: set[int]) -> Iterator[torch.Tensor]:
    """Reads what is there without unpacking it, which would run the user's hooks or a recomputation."""
    if isinstance(saved, torch.Tensor):
        yield saved
    elif isinstance(saved, (list, tuple, dict)):
        for part in saved.values() if isinstance(saved, dict) else saved:
            yield from _within(part, checkpoints)
    elif is_packed(saved):
        yield from _within(getattr(saved, "data", None), checkpoints)
        unpack = getattr(saved, "unpack_hook", None)
        frame = _closed_over(unpack, "frame") if _is_checkpoints(unpack) else None
        if frame and id(frame) not in checkpoints:
            checkpoints.add(id(frame))
            yield from _held_by_checkpoint(frame, checkpoints)
    elif _is_checkpoints(type(saved)):  # The wrapper of a result in a selective checkpoint's cache.
        yield from _within(getattr(saved, "val", None), checkpoints)


def _held_by_checkpoint(frame: Any, checkpoints: set[int]) -> Iterator[torch.Tensor]:
    """A checkpoint keeps its inputs outside the graph. A selective one also keeps the results that its policy chose."""
    yield from _within(getattr(frame, "saved_args", None), checkpoints)
    if keeper := getattr(getattr(frame, "input_saver", None), "grad_fn", None):  # Torch 2.11
        yield from _held_by(keeper, checkpoints)
    context = _closed_over(getattr(frame, "recompute_fn", None), "recompute_context")
    yield from _within(getattr(context, "storage", None), checkpoints)


def _is_checkpoints(thing: Any) -> bool:
    return getattr(thing, "__module__", None) == "torch.utils.checkpoint"


def _closed_over(function: Any, name: str) -> Any:
    if not getattr(function, "__closure__", None):
        return None
    cell = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True)).get(name)
    return cell and cell.cell_contents
