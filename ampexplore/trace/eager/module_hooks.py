"""Hooks on the calls that neither mode sees: those of modules and of compiled functions."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from ...model.graph import Scope
from ...model.recording import Recording
from ..internals.hook_points import hook
from .recorder import Recorder


def hook_modules(stack: ExitStack, recorder: Recorder, modules: dict[Scope, nn.Module]) -> None:
    """Notes the module of each scope. Torch's hooks would miss the module's own, and stay open when it raises."""

    @hook(stack, "torch.nn.Module.__call__")
    def call(call_module: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not recorder.is_active_here():
            return call_module(module, *args, **kwargs)
        recorder.undo.keep(module)
        calls = recorder.calls
        scope = Scope("module", type(module).__name__, calls.scope(calls.step()))
        if not recorder.unrecorded:
            modules[scope] = module
        return calls.in_module(scope, call_module, (module, *args), kwargs)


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
