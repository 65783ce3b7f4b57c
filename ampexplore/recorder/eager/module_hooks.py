"""Hooks on the calls that neither mode sees: those of modules, of threads and of compiled functions."""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from ...model.graph import Scope
from ...model.recording import Recording
from ...runtime.internals import frames
from ...runtime.internals.hook_points import hook
from .recorder import Recorder


def hook_modules(stack: ExitStack, recorder: Recorder, modules: dict[Scope, nn.Module]) -> None:
    """Notes the module of each scope. Torch's hooks would miss the module's own, and stay open when it raises."""
    home = threading.get_ident()

    @hook(stack, "torch.nn.Module.__call__")
    def call(call_module: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call_module(module, *args, **kwargs)
        if not recorder.is_active_here():
            recorder.uses_threads |= threading.get_ident() != home and recorder.undo.knows(module)
            return call_module(module, *args, **kwargs)
        recorder.undo.keep(module)
        calls = recorder.calls
        scope = Scope("module", type(module).__name__, calls.scope(calls.step()))
        if not recorder.unrecorded:
            modules[scope] = module
        return calls.in_module(scope, call_module, (module, *args), kwargs)


def hook_threads(stack: ExitStack, recorder: Recorder, is_real_loop: bool) -> None:
    """Notes whether another thread does a part of the step.

    Threads also write logs and draw progress bars. What tells a part of the step is that the code waits for it.
    """

    def handing_over(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder.uses_threads |= recorder.is_active_here()
        return stock(*args, **kwargs)

    hook(stack, "concurrent.futures.Future.result")(handing_over)
    if not is_real_loop:
        hook(stack, "concurrent.futures.ThreadPoolExecutor.submit")(handing_over)

    @hook(stack, "threading.Thread.join")
    def join(stock: Any, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_active_here():
            owners = (frames.owner(frame.f_code.co_filename) for frame in frames.outward(sys._getframe()))
            is_users_wait = next(owner for owner in owners if owner != "ours") == "user"
            recorder.uses_threads |= is_users_wait or not thread.daemon  # A data loader joins daemons as it ends.
        return stock(thread, *args, **kwargs)


def hook_compiled(stack: ExitStack, recorder: Recorder, recording: Recording) -> None:
    def callback_from_stance(stock: Any, callback: Any) -> Any:
        chosen = stock(callback)
        if callback and chosen is None and recorder.is_active_here():
            recording.uses_compile = True
        return chosen

    # A compiled function that runs under a mode would stay uncompiled for good.
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    with suppress(AttributeError):
        hook(stack, "torch._dynamo.eval_frame._callback_from_stance")(callback_from_stance)
