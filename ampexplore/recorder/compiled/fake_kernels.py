"""Runs the fake kernel of each custom op that the eager stage met, and compares its dtypes with the real kernel's."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ...model.finding import WrongFake
from ...model.graph import Site
from ...model.recording import Recording
from ...runtime.internals import frames
from ...runtime.internals.custom_ops import fake_kernel_of
from ...runtime.internals.dispatcher import AUTOCAST_KEYS, keys_off
from ..eager.arguments import arguments_of
from ..eager.specs import Invocation, blank, dtypes_in, fake_mode, quiet


def wrong_fakes(recording: Recording) -> list[WrongFake]:
    found, seen = [], set()
    for node, call in {} if recording.settings.fake else arguments_of(recording).operators.items():
        real = tuple(value.dtype for value in node.outputs)
        if call and node.id and not node.error and call.key not in seen:
            seen.add(call.key)
            if len(dtypes := _fake_dtypes(call)) == len(real) and dtypes != real:
                found.append(WrongFake(node.id, dtypes, _definition(call.func)))
    frames.add_sources({wrong.site for wrong in found}, recording.sources)
    return found


def _fake_dtypes(call: Invocation) -> tuple[str, ...]:
    """None at all if there is no fake kernel, which compiling reports. Autocast has cast the operands already."""
    if _definition(call.func) is None:
        return ()
    try:
        with quiet(), fake_mode(), torch.no_grad(), keys_off(AUTOCAST_KEYS):
            args, kwargs = call.arguments(blank)
            return dtypes_in(call.func(*args, **kwargs))
    except Exception:
        return ()


def _definition(op: Any) -> Site | None:
    """The last line of the function that was registered, which returns the result."""
    function = fake_kernel_of(op.name())
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    return code and Site(code.co_filename, max(line or 0 for *_, line in code.co_lines()))
