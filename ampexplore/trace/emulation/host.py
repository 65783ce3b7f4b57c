"""Follows the tensors that the code keeps on the CPU on purpose, which the device's autocast leaves alone.

Every tensor here says that it is on the CPU, and so does a `device` variable that was set for want of a GPU.
Only `.cpu()`, or a "cpu" that the user has spelt out in the call, tells that the CPU is meant.
"""

from __future__ import annotations

import ast
import itertools
import linecache
import re
from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..internals import frames
from ..internals.compat import BACKWARD_CALLS, C
from ..internals.dispatcher import autocast_key, key_set
from ..internals.ops import Args, Kwargs, tensors_among
from ..internals.storage import storage_of
from .remarks import Remarks, asking_frame, line_matches, site_of

_T: Any = torch.Tensor
_DEVICE_OF, _SET_DATA = _T.device.__get__, _T.data.__set__
# They are equal, and are told apart by identity: what `.device` gives for a tensor of either kind.
_HOST, _EMULATED = torch.device("cpu"), torch.device("cpu")
_SPELT_OUT = re.compile(r"""(\(|,|device\s*=)\s*["']cpu["']\s*[,)]""")
_MODULES = "nn/modules/", "nn/utils/rnn.py"


class Host:
    """A tensor is known by its storage, so that views and `.data` follow."""

    def __init__(self, device: str, remarks: Remarks) -> None:
        self._device, self._remarks = device, remarks
        self._storages = WeakIdKeyDictionary()
        self._autocast = key_set("AutocastCPU", autocast_key(device))
        self._to_device = getattr(_T, device, None)

    def holds(self, tensor: Any) -> bool:
        if not self._storages or not isinstance(tensor, torch.Tensor):
            return False
        with C.DisableTorchFunction():
            storage = storage_of(tensor)
        return storage is not None and storage in self._storages

    def run(self, call: Callable[..., Any], func: Any, args: Args, kwargs: Kwargs) -> Any:
        """`call(func, args, kwargs)` makes the call."""
        if func == _DEVICE_OF or func is torch.device:
            return self._telling(call(func, args, kwargs), func, args)
        if func is C._nn._parse_to:
            return self._parsed(call(func, args, kwargs), args[0] if args else kwargs.get("device"))
        to_host = self._destination(func, args, kwargs)
        if to_host is None and (not self._storages or func in BACKWARD_CALLS or func == _SET_DATA):
            return call(func, args, kwargs)
        operands = tensors_among(args, kwargs.values())
        if to_host is None and self._computes_here(operands):
            would_cast = torch.is_autocast_enabled("cpu") and not self._remarks.placement.cpu_regions
            with C._ExcludeDispatchKeyGuard(self._autocast) if would_cast else nullcontext():
                result = self._kept(call(func, args, kwargs), operands)
            if would_cast and isinstance(result, torch.Tensor):
                self._remarks.add(
                    "The code at {where} computes with a tensor that it keeps on the CPU, where "
                    f"{self._remarks.title}'s autocast casts nothing. Compiled stages do not follow this, and cast it "
                    "like any other.",
                    site_of(asking_frame(*_MODULES, "nn/functional.py")),
                )
            return result
        result = call(func, args, kwargs)
        if to_host is None or not isinstance(result, torch.Tensor):
            return result
        if to_host != self.holds(result) and any(result is operand for operand in operands) and "out" not in kwargs:
            result = result.to("cpu", copy=True)  # As a real move does, which leaves the original where it was.
        return self._kept(result, operands) if to_host else result

    def _destination(self, func: Any, args: Args, kwargs: Kwargs) -> bool | None:
        """True for the CPU, False for the device, and None if the call names no place."""
        if func is _T.cpu:
            frame = asking_frame(*_MODULES)
            return True if frame and frames.owner(frame.f_code.co_filename) == "user" else None
        if func is self._to_device:
            self._remarks.placement.reached_device = True
            return False
        place = args[1] if func in (_T.to, _T.type_as) and len(args) > 1 else kwargs.get("device")
        if isinstance(place, torch.Tensor):
            return self.holds(place)
        return self._is_host(place) if isinstance(place, (str, int, torch.device)) else None

    def _is_host(self, place: Any) -> bool:
        if place is _HOST or place is _EMULATED:
            return place is _HOST
        if type(place) is int or str(place).startswith(self._device):
            self._remarks.placement.reached_device = True
        if str(place) != "cpu" or not (frame := asking_frame(*_MODULES)):
            return False
        return frames.owner(frame.f_code.co_filename) == "user" and _names_cpu(frame)

    def _telling(self, device: Any, func: Any, args: Args) -> Any:
        if device != _HOST:
            return device
        if func is torch.device:
            return _HOST if self._is_host(device) else device
        return _HOST if self.holds(args[0]) else _EMULATED

    def _parsed(self, parts: tuple[Any, ...], place: Any) -> tuple[Any, ...]:
        """`Module.to` asks this first."""
        if parts[0] != _HOST:
            return parts
        if self.holds(place) or (not isinstance(place, torch.Tensor) and self._is_host(place)):
            return _HOST, *parts[1:]
        frame = asking_frame(*_MODULES)
        is_chosen = isinstance(place, (str, torch.device)) and str(place) == "cpu" and place is not _EMULATED
        if is_chosen and frame and frames.owner(frame.f_code.co_filename) == "library":
            self._remarks.placement.chose_cpu = site_of(frame)
        return _EMULATED, *parts[1:]

    def _computes_here(self, operands: list[torch.Tensor]) -> bool:
        """A GPU's op may take scalars, indices and lengths from the CPU."""
        held = [self.holds(operand) for operand in operands]
        if all(held) or not any(held):
            return any(held)
        with C.DisableTorchFunction():
            leading = (t for i, t in enumerate(operands) if held[i] and (i == 0 or t.is_floating_point()))
            return any(tensor.dim() for tensor in leading)

    def _kept(self, result: Any, operands: list[torch.Tensor]) -> Any:
        """An operand that is written or viewed stays where it is."""
        with C.DisableTorchFunction():
            before = [storage_of(operand) for operand in operands]
            for storage in map(storage_of, tensors_among([result])):
                if storage is not None and not any(storage is other for other in before):
                    self._storages[storage] = None
        return result


def _names_cpu(frame: FrameType) -> bool:
    """Whether "cpu" is an argument of the call that a frame is making. Python 3.10 knows only the call's line."""
    code = frame.f_code
    if hasattr(code, "co_positions"):
        first, last, start, end = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
        try:
            lines = [text.encode() for text in linecache.getlines(code.co_filename)[(first or 1) - 1 : last]]
            lines[-1] = lines[-1][:end]
            call: Any = ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
            arguments = *call.args, *(keyword.value for keyword in call.keywords)
            return any(isinstance(argument, ast.Constant) and argument.value == "cpu" for argument in arguments)
        except (SyntaxError, LookupError, AttributeError, TypeError):  # The source is gone, or has changed.
            return False
    return line_matches(frame, _SPELT_OUT)
