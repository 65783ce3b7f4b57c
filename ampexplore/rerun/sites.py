"""Tells which call site a torch function was called from, as the eager stage would name it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from ..model.accuracy import CallSite
from ..model.graph import Site
from ..model.repair import PASTED_FRAMES
from ..runtime.internals import frames
from ..runtime.internals.autograd import engine_code, in_backward
from ..runtime.internals.modules import module_call_code
from ..runtime.program.program import Program
from ..runtime.program.run import Run

ATTENTION = "multi_head_attention_forward"  # One call here, though the eager stage names the calls within it.
MODULE_CALL = module_call_code()
_OUTERMOST = (Run.attempt.__code__, engine_code())


class Location(NamedTuple):
    """`in_stock_module`: the call is in one of torch's modules, so the line is only that of its caller.

    `module_unknown`: checkpointing is running a bare function again, with no module around it.
    """

    site: CallSite
    in_stock_module: bool
    module_unknown: bool


def users_frames() -> Iterator[FrameType]:
    """The frames from here out to where the run, or its backward, began, without those of a repair's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _OUTERMOST[0] and frame.f_code is not _OUTERMOST[1]:
        if frame.f_code.co_name not in PASTED_FRAMES:
            yield frame
        frame = frame.f_back


def is_outside_torch(frame: FrameType) -> bool:
    return frames.owner(frame.f_code.co_filename) in ("user", "library")


def line_here() -> Site | None:
    """The innermost line outside torch."""
    for frame in frames.outward(sys._getframe(1)):
        if is_outside_torch(frame):
            return Site(frame.f_code.co_filename, frame.f_lineno)
    return None


class Locator:
    def __init__(self, program: Program) -> None:
        self.paths = program.names.paths_by_id()
        self.fallback = program.site or (None, None)

    def locate(self, call: str) -> Location:
        place = frames.pick_sites((frame.f_code.co_filename, frame.f_lineno) for frame in users_frames())[0]
        path, in_torch = None, True
        for frame in users_frames():
            if frame.f_code is MODULE_CALL and (path := self.paths.get(id(frame.f_locals["self"]))) is not None:
                break
            in_torch = in_torch and not is_outside_torch(frame)
        in_stock_module = in_torch and path is not None
        if path is None and in_backward():
            owners = (self.paths.get(id(f.f_locals.get("self"))) for f in users_frames() if is_outside_torch(f))
            path = next((owner for owner in owners if owner is not None), None)
        site = CallSite(path or "", call, *(place or self.fallback))
        return Location(site, in_stock_module, path is None and in_backward())
