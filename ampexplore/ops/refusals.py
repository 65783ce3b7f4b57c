"""Tells an op that refuses an input on purpose from one that stumbles over it."""

from __future__ import annotations

import dis
import os
import traceback

from ..model.graph import Site
from ..runtime.internals import frames
from .calling import Called

_RAISE = dis.opmap["RAISE_VARARGS"]
_TRITON = os.path.join("-packages", "triton", "")


def is_deliberate(called: Called) -> bool:
    """Whether the error came from a `raise` or an `assert`, from a missing kernel, or from a check in C++.

    It is an accident if one of torch's ops was handed operands that it cannot take, or if Python itself raised.
    """
    assert called.error
    if lacks_kernel(called.error) or frames.raised_at(called.error) is None:  # With no line, the op is torch's own.
        return True
    origin = frames.causes(called.error)[-1]
    if called.inspector.torch_raised:
        return _is_raised_by_statement(called.error) and called.error is not origin
    return type(origin) is RuntimeError or _is_raised_by_statement(origin)


def lacks_kernel(error: Exception) -> bool:
    """Whether there is no kernel for a dtype, in torch or in NumPy."""
    said = str(error)
    return isinstance(error, NotImplementedError) or "not implemented for" in said or "unsupported ScalarType" in said


def _is_raised_by_statement(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry is not None and entry.tb_frame.f_code.co_code[entry.tb_lasti] == _RAISE


def first_line(error: BaseException) -> str:
    """An error's class, and the start of its message."""
    return headline_of(type(error).__name__, str(error))


def headline_of(kind: str, message: str) -> str:
    said = message.strip().partition("\n")[0][:200].rstrip(".")
    return f"{kind}: {said}" if said else kind


def site_of_error(error: BaseException) -> Site | None:
    """The line that raised. If Triton's interpreter did, it is the kernel's line that it was running."""
    for link in reversed(frames.causes(error)):
        stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(link.__traceback__)]
        if site := frames.pick_sites(place for place in reversed(stack) if _TRITON not in place[0])[0]:
            return site
    return None
