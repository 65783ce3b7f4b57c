"""Follows the tensors that the code keeps on the CPU on purpose, which the device's autocast leaves alone.

Every tensor here says that it is on the CPU, and so does a `device` variable that was set for want of a GPU.
Only `.cpu()`, or a "cpu" that the user has spelt out in the call, tells that the CPU is meant.

A tensor that is made with no `device` is "unplaced". On a GPU's machine it would be on the CPU, but code that was
written for a CPU makes all its tensors so. It counts as the CPU's only where that cannot be a misreading: as a scalar,
and in a call whose tensors are all unplaced, once the code has sent another tensor to the device by name.
"""

from __future__ import annotations

import ast
import itertools
import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from ..internals import frames
from ..internals.compat import BACKWARD_CALLS
from ..internals.devices import factories, has_default_device, parse_to
from ..internals.dispatcher import autocast_key, key_set, keys_off
from ..internals.modes import torch_function_off
from ..internals.ops import Args, Kwargs, tensors_among
from .remarks import Remarks, asking_frame, line_matches, site_of
from .tensor_set import TensorSet

_T: Any = torch.Tensor
_DEVICE_OF, _SET_DATA = _T.device.__get__, _T.data.__set__
# They are equal, and are told apart by identity: what `.device` gives for a tensor of either kind.
_HOST, _EMULATED = torch.device("cpu"), torch.device("cpu")
_SPELT_OUT = re.compile(r"""(\(|,|device\s*=)\s*["']cpu["']\s*[,)]""")
_MODULES = "nn/modules/", "nn/utils/rnn.py"
_FACTORIES = factories()

_hosts: list[Host] = []


def is_host_scalar(thing: Any) -> bool:
    """Whether it is a tensor of no dimensions that would be on the CPU, beside the imitated device."""
    if not _hosts or not isinstance(thing, torch.Tensor):
        return False
    with torch_function_off():
        return thing.dim() == 0 and (_hosts[-1].holds(thing) or _hosts[-1].is_unplaced(thing))


class Host:
    """Runs each call of the code, and notes which of its results are kept on the CPU or unplaced."""

    def __init__(self, device: str, remarks: Remarks) -> None:
        self._device, self._remarks = device, remarks
        self._kept = TensorSet()
        self._unplaced = TensorSet()
        self._autocast = key_set("AutocastCPU", autocast_key(device))
        self._to_device = getattr(_T, device, None)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        _hosts.append(self)
        try:
            yield
        finally:
            _hosts.remove(self)

    def holds(self, tensor: Any) -> bool:
        return tensor in self._kept

    def is_unplaced(self, tensor: Any) -> bool:
        if isinstance(tensor, torch.nn.Parameter) and not self._remarks.placement.reached_device:
            return False  # Code that moves nothing means its model to be on the device.
        return tensor in self._unplaced

    def run(self, call: Callable[..., Any], func: Any, args: Args, kwargs: Kwargs) -> Any:
        """`call(func, args, kwargs)` makes the call."""
        if func == _DEVICE_OF or func is torch.device:
            return self._telling(call(func, args, kwargs), func, args)
        if func is parse_to:
            return self._parsed(call(func, args, kwargs), args[0] if args else kwargs.get("device"))
        to_host = self._destination(func, args, kwargs)
        if to_host is not None:
            return self._moved(call(func, args, kwargs), to_host, tensors_among(args, kwargs.values()), kwargs)
        if func == _SET_DATA:
            self._kept.note_new_data(*args)
            self._unplaced.note_new_data(*args)
            return call(func, args, kwargs)
        is_followed = self._kept or self._unplaced or func in _FACTORIES
        if not is_followed or func in BACKWARD_CALLS:
            return call(func, args, kwargs)
        operands = tensors_among(args, kwargs.values())
        if self._kept and self._computes_here(operands):
            return _marked(self._kept, self._run_uncast(call, func, args, kwargs), operands)
        if func is _T.type:  # The name of an old tensor type may hold the device.
            return self._moved(call(func, args, kwargs), None, operands, kwargs)
        if not operands and func in _FACTORIES and not has_default_device():
            return _marked(self._unplaced, call(func, args, kwargs), operands)
        if not operands or not all(map(self.is_unplaced, operands)):
            return call(func, args, kwargs)
        if self._remarks.placement.reached_device and any(map(_may_be_cast, operands)):
            return _marked(self._unplaced, self._run_uncast(call, func, args, kwargs), operands)
        return _marked(self._unplaced, call(func, args, kwargs), operands)

    def _run_uncast(self, call: Callable[..., Any], func: Any, args: Args, kwargs: Kwargs) -> Any:
        if not torch.is_autocast_enabled("cpu") or self._remarks.placement.cpu_regions:
            return call(func, args, kwargs)
        with keys_off(self._autocast):
            result = call(func, args, kwargs)
        site = site_of(asking_frame(*_MODULES, "nn/functional.py"))
        if site:
            self._remarks.placement.uncast_lines[site] = None
        if isinstance(result, torch.Tensor):
            self._remarks.add(
                "The code at {where} computes with a tensor that it keeps on the CPU, where "
                f"{self._remarks.title}'s autocast casts nothing. Compiled stages do not follow this, and cast it "
                "like any other.",
                site,
            )
        return result

    def _moved(self, result: Any, to_host: bool | None, operands: list[torch.Tensor], kwargs: Kwargs) -> Any:
        """The result of a call that names a place. `to_host` is None if it cannot be told which."""
        if not isinstance(result, torch.Tensor):
            return result
        is_operand = any(result is operand for operand in operands) and "out" not in kwargs
        if is_operand and to_host is not None and to_host != self.holds(result):
            result = result.to("cpu", copy=True)  # As a real move does, which leaves the original where it was.
        elif is_operand and result in self._unplaced:  # A copy would double the memory of a model.
            self._unplaced.discard(result)
        return _marked(self._kept, result, operands) if to_host else result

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
        if not any(held):
            return False
        if all(is_held or self.is_unplaced(operand) for is_held, operand in zip(held, operands, strict=True)):
            return True
        with torch_function_off():
            leading = (t for i, t in enumerate(operands) if held[i] and (i == 0 or t.is_floating_point()))
            return any(tensor.dim() for tensor in leading)


def _marked(place: TensorSet, result: Any, operands: list[torch.Tensor]) -> Any:
    place.add_results(result, operands)
    return result


def _may_be_cast(tensor: torch.Tensor) -> bool:
    with torch_function_off():
        return tensor.is_floating_point() and tensor.dim() > 0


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
