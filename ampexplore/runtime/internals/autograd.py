"""Autograd's engine and the nodes of its graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import lru_cache
from types import CodeType
from typing import Any

import torch

from .compat import C
from .lookup import private

# The node that adds to a leaf's `.grad`. Its `variable` is the leaf.
AccumulateGrad = private("torch._C._functions.AccumulateGrad")
# The base of custom Functions, and of the `ctx` that their methods are given.
FunctionBase = private("torch._C._FunctionBase")

# The attribute of a custom Function that holds the class of its nodes.
NODE_CLASS = "_backward_cls"

# The node that the engine is running on this thread, or None.
running_node = private("torch._C._current_autograd_node")
# Each thread numbers the nodes that it makes. This gives the number of its next one.
next_sequence_number = private("torch._C._autograd._get_sequence_nr")

_current_task = private("torch._C._current_graph_task_id")


def in_backward() -> bool:
    """Whether the engine is running a backward pass on this thread."""
    return _current_task() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass was started with `retain_graph`."""
    return C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    """Have the engine call this at the end of the running backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def engine_code() -> CodeType:
    """The code of the innermost Python frame under which a backward pass runs."""
    return torch.autograd.graph._engine_run_backward.__code__


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def function_of(node: Any) -> Any:
    """The custom Function that a node, or a `ctx`, belongs to. None for any other node."""
    return getattr(node, "_forward_cls", None)


def saving_hooks_off(pack: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Take the innermost saved-tensor hooks off from now to the end of the block, if they pack with `pack`."""
    aside = ExitStack()
    on_top = C._autograd._top_saved_tensors_default_hooks(True)
    if on_top and on_top[0] == pack:
        C._autograd._pop_saved_tensors_default_hooks()
        aside.callback(C._autograd._push_saved_tensors_default_hooks, *on_top)
    return aside


def saved_by(node: Any) -> Iterator[Any]:
    """What a node has saved for backward, still packed, so that no hook runs."""
    for name in _saving_slots(node.__class__):
        with suppress(RuntimeError):  # An earlier backward has freed it; the engine will say so.
            saved = getattr(node, name)
            yield from saved if isinstance(saved, (list, tuple)) else [saved]


def is_packed(thing: Any) -> bool:
    """Whether this is autograd's holder of a saved tensor. It may have `data` and an `unpack_hook`."""
    return isinstance(thing, C._autograd.SavedTensor)


@lru_cache(maxsize=1024)
def _saving_slots(kind: Any) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))
