"""Gives every run the random numbers of the captured one, whatever dtype asks for them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import torch

from ..model.graph import Node
from ..runtime.internals.modes import TorchDispatchMode
from ..runtime.internals.ops import Args, Kwargs, Op, describe, schema_of, tensors_among
from .sites import in_backward

Runner = Callable[[Args, Kwargs], Any]
Source: TypeAlias = "torch.Generator | torch.device"


@cache
def is_random(overload: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in overload.tags


def generator_of(args: Args, kwargs: Kwargs) -> Source:
    """An op's own generator, or the device whose default generator it uses."""
    given = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator))
    devices = (tensor.device for tensor in tensors_among(args))
    return next(given, None) or torch.device(kwargs.get("device") or next(devices, "cpu"))


def state_of(source: Source) -> torch.Tensor:
    if isinstance(source, torch.Generator):
        return source.get_state()
    return torch.get_rng_state() if source.type == "cpu" else torch.get_device_module(source).get_rng_state(source)


def set_state(source: Source, state: torch.Tensor) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(state)
    elif source.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(source).set_rng_state(state, source)


class RngReplay:
    """What a generator gives depends on the dtype that is drawn, so each draw is made in the capture's."""

    def __init__(self, nodes: list[Node]) -> None:
        self._captured: dict[str, deque[str]] = defaultdict(deque)
        self._by_state: dict[int, torch.dtype | None] = {}
        self._recomputes = any(node.call.phase == "recompute" for node in nodes)
        for node in nodes:
            if node.outputs and node.call.phase != "recompute":
                self._captured[node.op].append(node.outputs[0].dtype)

    def run(self, op: Op, args: Args, kwargs: Kwargs, run: Runner) -> Any:
        # Checkpointing sets the generator back, and must then get the same numbers again.
        state, captured = _moment(op, args, kwargs), self._captured[op.name]
        if state not in self._by_state or not in_backward():
            self._by_state[state] = getattr(torch, captured.popleft()) if captured else None
        return _drawn_in(self._by_state[state], op, args, kwargs, run)

    def is_redrawn(self, op: Op, args: Args, kwargs: Kwargs) -> bool:
        """Whether a recomputation is about to draw other numbers than forward did."""
        return in_backward() and self._recomputes and _moment(op, args, kwargs) not in self._by_state

    @contextmanager
    def again(self, source: Source, state: torch.Tensor) -> Iterator[None]:
        """After the run: draw once more what it drew from this state on."""
        present = state_of(source)
        try:
            set_state(source, state)
            with _RedrawMode(self._by_state):
                yield
        finally:
            set_state(source, present)


class _RedrawMode(TorchDispatchMode):
    def __init__(self, dtypes: dict[int, torch.dtype | None]) -> None:
        super().__init__()
        self._dtypes = dtypes

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(func):
            return func(*args, **kwargs)
        op = describe(func)
        return _drawn_in(self._dtypes.get(_moment(op, args, kwargs)), op, args, kwargs, lambda a, k: func(*a, **k))


def _widened(op: Op, args: Args, drawn: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """One in some hundred uniform draws is exactly 0 in half precision. It stands for any number below the next."""
    wide = drawn.to(dtype)
    is_from_zero_to_one = op.base in ("rand", "rand_like") or (
        op.base == "uniform_" and tuple(args[1:]) in ((), (0, 1))
    )
    if is_from_zero_to_one and dtype.itemsize > drawn.itemsize:
        wide.masked_fill_(wide == 0, torch.finfo(drawn.dtype).eps / 4)
    return wide


def _moment(op: Op, args: Args, kwargs: Kwargs) -> int:
    return hash((op.name, state_of(generator_of(args, kwargs)).numpy().tobytes()))


def _drawn_in(dtype: torch.dtype | None, op: Op, args: Args, kwargs: Kwargs, run: Runner) -> Any:
    like = args[0] if args and isinstance(args[0], torch.Tensor) else None
    wanted = kwargs.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
    if dtype is None or dtype is wanted or not (dtype.is_floating_point and wanted.is_floating_point):
        return run(args, kwargs)
    if like is not None and op.overwrites and op.writes == ((0, "self"),):
        return like.copy_(_widened(op, args, run((torch.empty_like(like, dtype=dtype), *args[1:]), kwargs), wanted))
    if any(slot.name == "dtype" for slot in schema_of(op.overload).arguments):
        return _widened(op, args, run(args, {**kwargs, "dtype": dtype}), wanted)
    if like is not None and op.base == "native_dropout" and args[2] is not False and args[1] < 1:
        mask = run((like.to(dtype), *args[1:]), kwargs)[1]
        return like * mask * (1 / (1 - args[1])), mask
    return run(args, kwargs)
