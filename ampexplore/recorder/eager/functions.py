"""Records each custom autograd Function as a group, in forward and in backward.

`Fn.apply` is often bound long before a capture, so replacing that attribute is not enough.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from torch.autograd.function import BackwardCFunction, Function

from ...model.graph import Site
from ...runtime.internals import frames
from ...runtime.internals.autograd import NODE_CLASS, FunctionBase, function_of
from ...runtime.internals.compat import GENERATED_FOR_OP
from ...runtime.internals.dispatcher import unobserved
from ...runtime.internals.hook_points import hook, replace
from ...runtime.internals.ops import Args, Kwargs
from ...runtime.internals.structures import named_tensors
from .recorder import Recorder

APPLY_IS_NATIVE = vars(Function)["apply"] is vars(FunctionBase)["apply"]  # From torch 2.16 on.


def hook_functions(stack: ExitStack, recorder: Recorder) -> None:
    with ExitStack() as both_ways:
        (_around_forward if APPLY_IS_NATIVE else _around_apply)(both_ways, recorder)
        for name in vars(BackwardCFunction).keys() & {"apply", "apply_boxed"}:
            hook(both_ways, f"torch.autograd.function.BackwardCFunction.{name}")(partial(_backward, recorder))
        stack.enter_context(both_ways.pop_all())


def _forward(recorder: Recorder, cls: Any, args: Args, kwargs: Kwargs, run: Callable[[], Any], has_node: bool) -> Any:
    """`has_node`: the Function's autograd node has been made already."""
    if cls.__name__.startswith(GENERATED_FOR_OP) or not recorder.is_active_here():
        return run()
    caller = recorder.caller()
    with unobserved():
        node = recorder.boundary(f"{cls.__name__}.forward", cls.__name__, (args, kwargs), caller)
        for _, tensor in named_tensors(args):
            if not tensor.requires_grad:  # A C++ extension could write it unseen.
                recorder.undo.keep_exposed(tensor)
        for collector in recorder.collectors:
            collector.on_function(node, cls, args)
    recorder.sequence.claim(node, ahead=0 if has_node else 1)
    return recorder.through(node, run, visible=True)


def _backward(recorder: Recorder, stock: Any, ctx: Any, *gradients: Any) -> Any:
    step = recorder.calls.step()
    if step is None or not recorder.is_active_here():
        return stock(ctx, *gradients)
    name = step.forward.call.name if step.forward else function_of(ctx).__name__
    caller = recorder.caller()
    with unobserved():
        node = recorder.boundary(f"{name}.backward", name, gradients, caller)
        if step.forward and step.forward.kind in ("group", "opaque"):
            node.call.scope = step.forward.call.scope
        node.call.site = _defined_at(function_of(ctx).backward) or node.call.site
        for collector in recorder.collectors:
            collector.on_function(node, function_of(ctx), gradients)
    return recorder.through(node, lambda: stock(ctx, *gradients), visible=True)


def _around_apply(stack: ExitStack, recorder: Recorder) -> None:
    """`Function.apply` always goes on to this class."""

    @hook(stack, "torch.autograd.function._SingleLevelFunction.apply")
    def apply(stock: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _forward(recorder, cls, args, kwargs, partial(stock, cls, *args, **kwargs), has_node=False)


def _around_forward(stack: ExitStack, recorder: Recorder) -> None:
    """The native `apply` asks the Function for the class of its node, and then for `forward`."""
    applying = threading.local()

    def attribute(cls: Any, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        if name == NODE_CLASS:
            applying.function = cls
        if name != "forward" or getattr(applying, "function", None) is not cls:
            return found

        @wraps(found)
        def forward(*args: Any, **kwargs: Any) -> Any:
            applying.function = None
            operands = args[1:] if args and isinstance(args[0], FunctionBase) else args
            return _forward(recorder, cls, operands, kwargs, partial(found, *args, **kwargs), has_node=True)

        return forward

    replace(stack, "torch.autograd.function.FunctionMeta.__getattribute__", attribute)


def _defined_at(function: Any) -> Site | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return frames.pick_sites([(code.co_filename, code.co_firstlineno)])[0] if code else None
