"""Finds the memory that eager autograd keeps for backward.

Saved-tensor hooks would change what autograd does, so the graph is read just before the engine runs.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from ....analysis.cost import is_conversion
from ....model.dtypes import bits, is_float
from ....model.graph import WEIGHT_ROLES, Node, Role, SavedTensor, Stage, Value, position, position_of
from ...internals.compat import C
from ...internals.ops import tensors_among
from ...internals.storage import address_of, storage_of
from ..calls import Steps
from ..values import describe_tensor
from .base import Collector


@dataclass(slots=True)
class _Found:
    saver: Node
    value: Value
    nbytes: int
    tensor: weakref.ref[torch.Tensor]


class SavedCollector(Collector):
    """Of several backward passes, the one that starts with the most memory counts."""

    def hook(self, stack: ExitStack) -> None:
        self._largest: list[_Found] = []

    def on_backward(self, steps: Steps) -> None:
        if C._current_graph_task_id() != -1:  # A reentrant checkpoint: what it saves was recomputed just now.
            return
        with self.recorder.optional("Listing the tensors saved for backward"):
            self._largest = max(self._largest, self._saved_by(steps), key=lambda all_: sum(one.nbytes for one in all_))

    def _saved_by(self, steps: Steps) -> list[_Found]:
        savers = [(step, node) for step, known in steps.items() if _slots(step.__class__) and (node := known.forward)]
        found: dict[int, _Found] = {}
        for step, node in sorted((pair for pair in savers if pair[1].id), key=lambda pair: position(pair[1])):
            for tensor in _held_by(step):
                if (key := address_of(tensor)) not in found:
                    storage = storage_of(tensor)
                    value = describe_tensor(tensor, self.recorder.values.maker(tensor))
                    nbytes = value.nbytes or 0 if storage is None else storage.nbytes()
                    if nbytes and not _is_python_number(value):
                        found[key] = _Found(node, value, nbytes, weakref.ref(tensor))
        return list(found.values())

    def finish(self, stage: Stage) -> None:
        stage.kept = []
        for one, in_float32 in zip(self._largest, self._sizes_in_float32(stage.nodes), strict=True):
            name, role = self._name(one, stage.nodes)
            value = one.value
            stage.kept.append(SavedTensor(one.saver.id, value.dtype, value.shape, one.nbytes, name, role, in_float32))

    def _sizes_in_float32(self, nodes: list[Node]) -> list[int]:
        """Without its cast, a tensor would be the one that it was cast from, which is kept once, or is a weight."""
        sources = [_behind(one.value, nodes) for one in self._largest]
        # One op can have several results, as a norm has its statistics, so the shape is a part of the key.
        keys = [
            (source.producer or source.name or self._name(one, nodes)[0] or id(source), source.shape)
            for one, (source, _) in zip(self._largest, sources, strict=True)
        ]
        counted = {key for key, (_, is_cast) in zip(keys, sources, strict=True) if not is_cast}
        sizes = []
        for one, key, (source, is_cast) in zip(self._largest, keys, sources, strict=True):
            if not is_cast:
                sizes.append(_widened(one.nbytes, one.value.dtype))
            elif source.role in WEIGHT_ROLES or key in counted:
                sizes.append(0)
            else:
                counted.add(key)
                sizes.append(_widened(source.nbytes or 0, source.dtype))
        return sizes

    def _name(self, found: _Found, nodes: list[Node]) -> tuple[str, Role]:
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
        if len(node.inputs) != 1 or not (node.kind == "view" or is_conversion(node)):
            break
        value, is_cast = node.inputs[0], is_cast or node.kind == "cast"
    return value, is_cast


def _widened(nbytes: int, dtype: str) -> int:
    return nbytes * max(32 // bits(dtype), 1) if is_float(dtype) else nbytes


def _is_python_number(value: Value) -> bool:
    return value.producer is None and value.shape == () and value.dtype in ("float64", "int64")


@lru_cache(maxsize=1024)
def _slots(kind: Any) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def _held_by(step: Any) -> Iterator[torch.Tensor]:
    for name in _slots(step.__class__):
        with suppress(RuntimeError):  # An earlier backward has freed it; the engine will say so.
            yield from _within(getattr(step, name))
    # Torch's own Functions stash only random state, which stays on the host.
    if (function := getattr(step, "_forward_cls", None)) and not function.__module__.startswith("torch."):
        yield from tensors_among(vars(step).values())


def _within(saved: Any) -> Iterator[torch.Tensor]:
    """Reads what is there without unpacking it, which would run the user's hooks or a recomputation."""
    if isinstance(saved, torch.Tensor):
        yield saved
    elif isinstance(saved, (list, tuple)):
        for part in saved:
            yield from _within(part)
    elif isinstance(saved, C._autograd.SavedTensor):
        yield from _within(getattr(saved, "data", None))
        if (unpack := getattr(saved, "unpack_hook", None)) and (frame := _checkpoint_behind(unpack)):
            yield from _within(getattr(frame, "saved_args", None))
            if keeper := getattr(getattr(frame, "input_saver", None), "grad_fn", None):  # Torch 2.11
                yield from _held_by(keeper)


def _checkpoint_behind(unpack: Any) -> Any:
    """A checkpoint keeps its inputs outside the graph, in a frame that its hook closes over."""
    if getattr(unpack, "__module__", None) != "torch.utils.checkpoint" or not unpack.__closure__:
        return None
    cell = dict(zip(unpack.__code__.co_freevars, unpack.__closure__, strict=True)).get("frame")
    return cell and cell.cell_contents
