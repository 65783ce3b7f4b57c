"""Reads how a custom Function, or a function under `@autocast`, is decorated."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...model.dtypes import name_of
from ...model.evidence import Decorator, FunctionCall, Method
from ...model.graph import Site
from . import frames
from .hook_points import CUSTOM_BWD_FRAME, CUSTOM_FWD_FRAME, patched, subclasses

_WRAPPERS = {CUSTOM_FWD_FRAME: "custom_fwd", CUSTOM_BWD_FRAME: "custom_bwd"}
_LONGEST_HEADER = 40


def read_method(function: Callable[..., Any]) -> Method | None:
    """None for torch's own Functions, which users cannot mend."""
    layers = list(_layers(function))
    code = getattr(layers[-1], "__code__", None)
    if code is None or frames.owner(code.co_filename) in ("torch", "ours"):
        return None
    header = _header(code)
    site = Site(code.co_filename, max(header, default=code.co_firstlineno))
    last_line = max((line for _, _, line in code.co_lines() if line), default=site.line)
    decorators = (_decorator(layer, header, site) for layer in layers[:-1])
    return Method(site, last_line, next(filter(None, decorators), None))


def decorator_line(function: Callable[..., Any], word: str) -> Site | None:
    """The line above a function's `def` that holds a word."""
    code = getattr(list(_layers(function))[-1], "__code__", None)
    if code is None:
        return None
    return next((Site(code.co_filename, n) for n, text in _header(code).items() if word in text), None)


def _layers(function: Any) -> Iterator[Any]:
    for _ in range(16):
        yield function
        if (function := getattr(function, "__wrapped__", None)) is None:
            return


def _header(code: Any) -> dict[int, str]:
    """The lines from the first decorator down to `def`; none where the source cannot be read."""
    lines = {}
    for number in range(code.co_firstlineno, code.co_firstlineno + _LONGEST_HEADER):
        lines[number] = linecache.getline(code.co_filename, number).strip()
        if lines[number].startswith("def "):
            return lines
    return {}


def _decorator(wrapper: Any, header: dict[int, str], definition: Site) -> Decorator | None:
    code = getattr(wrapper, "__code__", None)
    if code is None or code.co_name not in _WRAPPERS or frames.owner(code.co_filename) != "torch":
        return None
    name = _WRAPPERS[code.co_name]
    given = {key: cell.cell_contents for key, cell in zip(code.co_freevars, wrapper.__closure__, strict=True)}
    line = next((number for number, text in header.items() if name in text), definition.line)
    device, cast_inputs = given.get("device_type", "cuda"), given.get("cast_inputs")
    # The deprecated decorators return the new ones, so only their spelling, without a device, tells.
    written = " ".join(text for number, text in header.items() if line <= number < definition.line)
    spelled = re.match(rf"@(torch\.cuda\.amp\.|cuda\.amp\.|amp\.)?{name}\b(?!\s*\([^@]*device_type)", written)
    deprecated = device == "cuda" and bool(spelled)
    return Decorator(name, device, Site(definition.file, line), cast_inputs and name_of(cast_inputs), deprecated)


@contextmanager
def redecorated(call: FunctionCall, device: str, in_float32: bool) -> Iterator[None]:
    """Give a Function the right pair of decorators for a while, in place of those that it has."""
    decorator = call.forward.decorator
    wanted = "float32" if in_float32 else decorator and decorator.cast_inputs
    cast_inputs = getattr(torch, wanted) if wanted else None
    with ExitStack() as stack:
        for function in subclasses(torch.autograd.Function):
            if function.__name__ == call.name and read_method(function.forward) == call.forward:
                forward = torch.amp.custom_fwd(_bare(function.forward), device_type=device, cast_inputs=cast_inputs)
                backward = torch.amp.custom_bwd(_bare(function.backward), device_type=device)
                stack.enter_context(patched(function, "forward", staticmethod(forward)))
                stack.enter_context(patched(function, "backward", staticmethod(backward)))
        yield


def _bare(function: Any) -> Any:
    """What lies within the innermost `custom_fwd` or `custom_bwd`."""
    wrappers = [
        layer for layer in _layers(function) if getattr(getattr(layer, "__code__", None), "co_name", "") in _WRAPPERS
    ]
    return wrappers[-1].__wrapped__ if wrappers else function
