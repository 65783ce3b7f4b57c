"""Dynamo, AOTAutograd and inductor. They are slow to import, so each function imports what it needs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ...model.graph import Site
from .lookup import find, private

# A decorator: dynamo neither traces the function nor starts a graph within it. It imports dynamo on the first call.
uncompiled = private("torch._disable_dynamo")

# Compiling a module leaves these attributes on it: the first is torch's, the second Lightning's.
MARKS_ON_MODULES = ("_is_torch_compile", "_compile_kwargs")
# So begin the attributes that dynamo leaves on a tensor, and those that `Module.compile` sets.
TENSOR_MARK_PREFIX, COMPILED_CALL_PREFIX = "_dynamo", "_compiled"


def is_compiled_module(thing: Any) -> bool:
    """Whether this is what `torch.compile` returns for a module."""
    return isinstance(thing, find("torch._dynamo.eval_frame.OptimizedModule"))


def module_within(compiled: Any) -> Any:
    return compiled._orig_mod


def function_within(compiled: Any) -> Any:
    return compiled._torchdynamo_orig_callable


def traced_caller() -> tuple[Site, str]:
    """While dynamo traces a function, the line that has called it, and the name of that line's module."""
    traced = find("torch._dynamo.symbolic_convert.InstructionTranslator").current_tx().output.current_tx
    traced = getattr(traced, "parent", None) or traced
    return Site(traced.f_code.co_filename, traced.lineno), traced.f_globals.get("__name__", "")


def traces_inference_as_no_grad() -> bool:
    return getattr(find("torch._dynamo.config"), "fake_tensor_disable_inference_mode", False)


def aot_function(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    """AOTAutograd without dynamo."""
    return find("torch._functorch.aot_autograd.aot_function")(*args, **kwargs)


def traces_backward_under_autocast() -> bool:
    """Whether AOTAutograd traces backward under the autocast state around the compiled call."""
    return find("torch._functorch.config").backward_pass_autocast == "same_as_forward"


def turn_disk_caches_off(stack: ExitStack) -> None:
    """Until `stack` closes, no part of the compiler reads or writes a cached graph."""
    inductor_config = find("torch._inductor.config")
    stack.enter_context(aot_settings(enable_autograd_cache=False, enable_remote_autograd_cache=False))
    stack.enter_context(inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False))
    stack.enter_context(find("torch._dynamo.config").patch(caching_precompile=False))


def aot_settings(**settings: Any) -> AbstractContextManager[Any]:
    """Change settings of AOTAutograd for a block."""
    return find("torch._functorch.config").patch(**settings)


def has_aot_setting(name: str) -> bool:
    return hasattr(find("torch._functorch.config"), name)
