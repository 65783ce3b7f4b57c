"""Makes autocast regions for the missing device apply to CPU tensors."""

from __future__ import annotations

import re
import sys
import weakref
from contextlib import ExitStack
from typing import Any

import torch

from ..internals import frames
from ..internals.amp import is_enabled, set_enabled
from ..internals.compat import never_compile
from ..internals.hook_points import AUTOCAST_FRAME, hook
from .presence import is_missing
from .remarks import Remarks, asking_frame, line_matches, site_of
from .source_arguments import UNKNOWN, of_decorator, of_stored

_AUTOCAST_FILES = ("amp/autocast_mode.py", "cuda/amp/", "cpu/amp/")
_FOR_THE_CPU = re.compile(r"""autocast\(\s*(device_type\s*=\s*)?["']cpu["']|cpu\.amp\.autocast""")

# Whether each region that has been met was meant to be on, or None if that could not be found out.
_meant_on: weakref.WeakKeyDictionary[Any, bool | None] = weakref.WeakKeyDictionary()


def install(stack: ExitStack, device: str, remarks: Remarks) -> None:
    turns_itself_off = device == "cuda" and is_missing(device)

    @hook(stack, "torch.autocast.__init__")
    def init_anywhere(
        init: Any, self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
    ) -> None:
        # Only CUDA takes any dtype, such as float32. Its regions may be named by `x.device.type`.
        is_ours = device_type == device or (device_type, device) == ("cpu", "cuda")
        init(self, device_type, dtype, enabled and not is_ours, cache_enabled)
        if is_ours:
            _meant_on[self] = enabled
            set_enabled(self, enabled)

    def turn_back_on(self: Any) -> None:
        if not is_enabled(self) and _meant_on[self] is not False:
            set_enabled(self, True)
            stack.callback(set_enabled, self, False)

    def look_at(self: Any) -> None:
        if self.device == "cpu" and (frame := asking_frame(*_AUTOCAST_FILES)) and line_matches(frame, _FOR_THE_CPU):
            remarks.add(
                f'The autocast region at {{where}} names "cpu". Here it counts as {remarks.title}\'s; '
                "on the real device it would do nothing.",
                site_of(frame),
            )
            if is_enabled(self):
                remarks.placement.cpu_regions.add(id(self))
        if self.device != device or not turns_itself_off:
            return
        if self not in _meant_on:
            _meant_on[self] = is_enabled(self) or _was_asked_to_be_on(self)
            turn_back_on(self)
        if _meant_on[self] is None:
            remarks.add(
                "The autocast region entered at {where} was made before the capture, where it is off for want of "
                "a GPU. Its source does not tell whether it was meant to be on; it was taken to be.",
                site_of(asking_frame(*_AUTOCAST_FILES, "nn/modules/")),
            )

    # Code names the device either as a literal or as `x.device.type`, so the two are one here.
    def mirror(source: str) -> None:
        if source in ("cpu", device):
            other = device if source == "cpu" else "cpu"
            torch.set_autocast_enabled(other, torch.is_autocast_enabled(source))
            torch.set_autocast_dtype(other, torch.get_autocast_dtype(source))

    @hook(stack, "torch.autocast.__enter__")
    def enter_both(enter: Any, self: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            look_at(self)
        enter(self)
        mirror(self.device)
        return self

    @hook(stack, "torch.autocast.__exit__")
    def leave_both(leave: Any, self: Any, *exception: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            remarks.placement.cpu_regions.discard(id(self))
        swallowed = leave(self, *exception)
        mirror(self.device)
        return swallowed

    @hook(stack, "torch.amp.autocast_mode._cast")
    def cast_inputs(cast: Any, value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return cast(value, "cpu" if device_type == device else device_type, dtype)

    for function in (init_anywhere, enter_both, leave_both):
        never_compile(function)
    for known in list(_meant_on):  # Dynamo reads a region without entering it.
        if known.device == device:
            turn_back_on(known)
    stack.callback(torch.set_autocast_enabled, "cpu", torch.is_autocast_enabled("cpu"))
    stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
    mirror(device)


def _was_asked_to_be_on(region: Any) -> bool | None:
    caller = next(f for f in frames.outward(sys._getframe()) if _is_outside_regions(f.f_code))
    decorated = caller.f_locals.get("func") if caller.f_code.co_name == AUTOCAST_FRAME else None
    arguments = of_decorator(decorated, torch.autocast) or of_stored(torch.autocast, region) or {}
    enabled = arguments.get("enabled", UNKNOWN)
    return None if enabled is UNKNOWN else bool(enabled)


def _is_outside_regions(code: Any) -> bool:
    return frames.owner(code.co_filename) != "ours" and code.co_name != "__enter__"
