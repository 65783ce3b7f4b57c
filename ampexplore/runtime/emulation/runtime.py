"""Answers the common calls of `torch.cuda` where there is no GPU. Torch's own code is told the truth."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from ...model.graph import Site
from ..internals import frames
from ..internals.compat import never_compile
from ..internals.compiler import traced_caller
from ..internals.hook_points import ABSENT, replace, wrap
from .libraries import Libraries
from .presence import is_missing
from .remarks import Remarks

_NAME, _MEMORY, _VERSION = "CPU standing in", 80 * 2**30, "12.8"
_LEGACY_TYPES = "Float Half BFloat16 Double Long Int Short Char Byte Bool".split()


class _Stream(nullcontext[None]):
    """Also a device guard. On the CPU all work is done in order, and at once."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def query(self) -> bool:
        return True

    def synchronize(self, *_: Any) -> None:
        pass

    wait = wait_stream = wait_event = synchronize

    def record_event(self, event: _CudaEvent | None = None) -> _CudaEvent:
        event = event or _CudaEvent()
        event.record()
        return event


class _CudaEvent(_Stream):
    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: _CudaEvent) -> float:
        return (end._time - self._time) * 1000


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


_PRESENCE: dict[str, Callable[..., Any]] = {
    "is_available": _always(True),
    "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", "1")),  # One for each of torchrun's ranks.
}
_HARMLESS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("init", "set_device", "synchronize", "empty_cache", "ipc_collect", "set_stream"), _always(None)),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), _always(None)),
    **dict.fromkeys(("stream", "current_stream", "default_stream"), _Stream),
    "set_device_index": _always(None),
    **dict.fromkeys(("current_device", "current_device_index"), _always(0)),
    "is_bf16_supported": _always(True),
    "is_current_stream_capturing": _always(False),
    "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state_all": lambda states: torch.set_rng_state(next(iter(states))),
}
_MADE_UP: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), _always(0)),
    **dict.fromkeys(("mem_get_info", "get_memory_info"), _always((_MEMORY, _MEMORY))),
    "memory_stats": lambda *_, **__: {},
    "memory_summary": _always(_NAME),
    "get_device_name": _always(_NAME),
    "get_device_capability": _always((8, 0)),
    "get_device_properties": _always(
        SimpleNamespace(name=_NAME, major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)
    ),
}


def install(stack: ExitStack, device: str, remarks: Remarks) -> None:
    module = torch.get_device_module(device)
    # These make tensors without passing through a mode.
    for name in (f"{kind}Tensor" for kind in _LEGACY_TYPES if hasattr(module, f"{kind}Tensor")):
        replace(stack, f"torch.{device}.{name}", getattr(torch, name))
    if not is_missing(device):
        return
    is_installed = [True]  # A module imported meanwhile may keep one of our functions for good.
    stack.callback(is_installed.clear)
    libraries = Libraries(stack, device)
    presence = _PRESENCE | {"current_accelerator": _always(torch.device(device))}

    def answering(home: str, name: str, answer: Callable[..., Any], stock: Any) -> Any:
        @torch.compiler.assume_constant_result
        def is_answered() -> bool:
            site, asker, frame = _caller()
            owner = frames.owner(site.file)
            if not is_installed or owner not in ("user", "library"):
                return False
            if name in _MADE_UP:
                remarks.add(f"{home}.{name}() at {{where}} got a made-up answer.", site)
            return owner == "user" or name not in presence or libraries.may_believe(asker, frame)

        def emulated(*args: Any, **kwargs: Any) -> Any:
            return (answer if is_answered() else stock)(*args, **kwargs)

        never_compile(emulated)
        return functools.update_wrapper(emulated, stock, assigned=("__doc__",))

    for home in filter(None, (module, getattr(module, "random", None), torch.accelerator)):
        for name, answer in (presence | _HARMLESS | _MADE_UP).items():
            if hasattr(home, name):
                wrap(stack, f"{home.__name__}.{name}", functools.partial(answering, home.__name__, name, answer))
    for name, kind in (("Stream", _Stream), ("Event", _CudaEvent), ("device", _Stream)):
        if hasattr(module, name):
            replace(stack, f"torch.{device}.{name}", kind)
    replace(stack, "torch.Tensor.record_stream", _always(None))
    if device == "cuda":
        for name in ("range_push", "range_pop", "mark"):
            replace(stack, f"torch.cuda.nvtx.{name}", _always(0))
        if torch.version.cuda is None:
            replace(stack, "torch.version.__getattr__", _cuda_version)
            replace(stack, "torch.version.cuda", ABSENT)


def _cuda_version(name: str) -> str | None:
    """Packages pick the kernels to load by this number, so it is given only to a check for TF32."""
    if name != "cuda":
        raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
    code = sys._getframe(1).f_code
    return _VERSION if "tf32" in code.co_name and frames.owner(code.co_filename) != "torch" else None


never_compile(_cuda_version)


def _caller() -> tuple[Site, str, FrameType | None]:
    """The line that calls an emulated function, its module, and its frame unless dynamo is tracing it."""
    frame = sys._getframe(2)
    if frame.f_code.co_filename == __file__:
        frame = sys._getframe(3)
        return Site(frame.f_code.co_filename, frame.f_lineno), frame.f_globals.get("__name__", ""), frame
    return *traced_caller(), None
