"""Checks the arguments of `capture`, and turns them into a Program."""

from __future__ import annotations

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from ...errors import resting_on_torch
from ...model.dtypes import name_of, parse_autocast_dtype
from ...model.recording import MODES, RULES, Settings
from ..emulation import emulating
from ..internals.compiler import function_within, is_compiled_module, module_within
from ..internals.custom_ops import qualified_name
from ..internals.fakes import FakeTensor, fake_mode_off
from ..internals.frames import caller_site
from ..internals.hook_points import COMPILED_FRAME
from ..internals.ops import Args, Kwargs
from .compile_options import from_request
from .global_state import GlobalState
from .names import Names
from .program import Program


def prepare(
    fn: Any,
    args: Any,
    kwargs: Any,
    *,
    dtype: Any,
    mode: str,
    rules: Any,
    loss: Any,
    loss_scale: Any,
    autocast: bool,
    backward_in_autocast: bool = False,
    fake: bool = False,
    decompositions: Any = None,
    dynamic: bool = False,
) -> Program:
    given, fn, args, kwargs = fn, plain_callable(fn), _positional(args), _keywords(kwargs)
    _choose("mode", mode, MODES)
    if loss is not None and not callable(loss):
        raise TypeError(f"loss= must be a function from the output to a scalar, not {type(loss).__name__}.")
    for name, flag in (("autocast", autocast), ("backward_in_autocast", backward_in_autocast), ("fake", fake)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name}= must be True or False, not {flag!r}.")
    names = Names(fn, args, kwargs)
    device = device_of(names, fake)
    rules = device if rules is None else checked_rules(rules)
    if fake and (rules != device or not torch.get_device_module(device).is_available()):
        device = "cpu"
    if rules != device and device != "cpu":
        raise ValueError(f"rules={rules!r} can be imitated on CPU tensors only, and these are on {device}.")
    settings = Settings(
        dtype=parse_autocast_dtype(name_of(torch.get_autocast_dtype(rules)) if dtype is None else dtype),
        mode=mode,
        device=device,
        rules=rules,
        autocast=autocast,
        backward_in_autocast=backward_in_autocast,
        loss_scale=_scale(loss_scale, rules if rules != device else None),
        fake=fake,
    )
    with fake_mode_off() if fake else nullcontext():
        state = GlobalState(device)
    was_compiled = fn is not given and not isinstance(given, type)
    options = from_request(decompositions, dynamic, given if was_compiled else None)
    program = Program(fn, args, kwargs, names, settings, loss, caller_site(), state, was_compiled, options)
    if fake:
        with resting_on_torch("fake=True"):
            from .fake import FakeProgram

            return FakeProgram.of(program)
    return program


def checked_rules(rules: Any) -> str:
    return _choose("rules", str(rules).lower(), RULES)


def title_of(fn: Any) -> str:
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, type):
        return owner.__name__
    if isinstance(fn, functools.partial):
        return title_of(fn.func)
    if isinstance(fn, torch.library.CustomOpDef):
        return qualified_name(fn)
    if isinstance(owner, nn.Module):
        return f"{type(owner).__name__}.{fn.__name__}"
    return str(getattr(fn, "__name__", type(fn).__name__))


def _choose(name: str, given: Any, choices: tuple[str, ...]) -> str:
    if given not in choices:
        raise ValueError(f"{name}={given!r} is not known. Choose {', '.join(map(repr, choices))}.")
    return str(given)


def plain_callable(fn: Any) -> Callable[..., Any]:
    if isinstance(fn, type) and issubclass(fn, torch.autograd.Function):
        return fn.apply
    if isinstance(fn, type) and issubclass(fn, nn.Module):
        raise TypeError(f"fn is the class {fn.__name__}. Pass an instance of it.")
    if is_compiled_module(fn):
        return plain_callable(module_within(fn))
    if not callable(fn):
        raise TypeError(
            f"fn must be a module, a function or an operator, not {type(fn).__name__}. "
            "Write capture(model, (x,)), not capture(model(x))."
        )
    # A decorator copies the attributes of what it wraps, so only the code tells a compiled function.
    if getattr(getattr(fn, "__code__", None), "co_name", "") == COMPILED_FRAME:
        return plain_callable(function_within(fn))
    return fn


def _positional(args: Any) -> Args:
    if isinstance(args, torch.Tensor):
        return (args,)
    if not isinstance(args, (tuple, list)):
        hint = " Pass a mapping as kwargs=, or wrap it: (batch,)." if isinstance(args, Mapping) else ""
        raise TypeError(f"args must be a tuple of arguments or one tensor, not {type(args).__name__}.{hint}")
    return tuple(args)


def _keywords(kwargs: Any) -> Kwargs:
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(k, str) for k in kwargs)):
        raise TypeError(f"kwargs must be a mapping from names to arguments, not {type(kwargs).__name__}.")
    return dict(kwargs or {})


def _scale(loss_scale: Any, imitated: str | None) -> float:
    scale = loss_scale
    if hasattr(loss_scale, "get_scale"):
        with emulating(imitated) if imitated else nullcontext() as remarks:
            scale = loss_scale.get_scale()
        for sentence in remarks.sentences() if remarks else ():
            warnings.warn(sentence, stacklevel=4)
    if isinstance(scale, torch.Tensor) and scale.numel() == 1:
        scale = scale.item()
    if not isinstance(scale, numbers.Real) or not 0 < float(scale) < math.inf:
        raise ValueError(f"loss_scale= must be a positive number or a GradScaler, not {loss_scale!r}.")
    return float(scale)


def device_of(names: Names, fake: bool) -> str:
    """The accelerator, if any input or weight is on one. What a function merely refers to comes last."""
    given = [tensor for _, tensor in names.tensors(names.arguments.items())]
    weights = [p for module in names.modules() for p in (*module.parameters(), *module.buffers())]
    tensors = given + weights or [tensor for _, tensor in names.tensors()]
    if not fake and (hollow := next((t for t in tensors if t.is_meta or isinstance(t, FakeTensor)), None)) is not None:
        raise ValueError(
            f"{'Meta' if hollow.is_meta else 'Fake'} tensors have no values to compute with. "
            "Pass fake=True to capture shapes and dtypes alone."
        )
    device = next((kind for tensor in tensors if (kind := tensor.device.type) not in ("cpu", "meta")), "cpu")
    if device not in RULES:
        raise ValueError(f"Tensors on {device!r} cannot be captured. Use one of {', '.join(RULES)}.")
    return device
