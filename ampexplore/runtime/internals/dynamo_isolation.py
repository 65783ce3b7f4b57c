"""Lets dynamo compile the user's code as if for the first time, and leaves its caches as they were."""

from __future__ import annotations

import gc
import logging
import types
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame, pgo, utils
from torch._functorch import config as aot_config

from .compat import C
from .frames import owner
from .hook_points import patched, refill, refill_on_close, replace

_NOISY_LOGGERS = ("torch._", "torch.fx")


@contextmanager
def compiling_apart() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_quiet())
        stack.enter_context(_fresh_code())
        # What dynamo has learnt about changing shapes must flow neither in nor out.
        replace(stack, "torch._dynamo.pgo._CODE_STATE", defaultdict(pgo.CodeState))
        stack.enter_context(
            torch._dynamo.config.patch(
                automatic_dynamic_local_pgo=False,
                automatic_dynamic_remote_pgo=False,
                caching_precompile=False,
                suppress_errors=False,
            )
        )
        stack.enter_context(
            aot_config.patch(
                enable_autograd_cache=False,
                enable_remote_autograd_cache=False,
                force_non_lazy_backward_lowering=True,
                donated_buffer=False,  # Lowered so early, backward would refuse `retain_graph`.
            )
        )
        counts = {name: counter.copy() for name, counter in utils.counters.items()}
        stack.callback(refill, utils.counters, counts)
        for table in (eval_frame.cached_backends, utils.warn_once_cache, utils.guard_failures):
            refill_on_close(stack, table)
        stack.callback(utils.graph_break_reasons.__setitem__, slice(None), list(utils.graph_break_reasons))
        # The first compile of a process turns this off for good.
        replace(
            stack, "torch.distributions.Distribution._validate_args", torch.distributions.Distribution._validate_args
        )
        yield


@contextmanager
def _fresh_code() -> Iterator[None]:
    """Dynamo keeps its cache on code objects, and can only clear one whole.

    So functions that it has met run on a copy of their code meanwhile, and every code object that
    is new to it is cleared afterwards.
    """
    tracker = convert_frame.input_codes
    met = {id(code): code for ref in tracker.seen if (code := ref()) is not None}
    swapped = _functions_holding({key: code for key, code in met.items() if _has_state(code)})
    try:
        for function, code in swapped:
            function.__code__ = _copy_of(code)
        yield
    finally:
        for function, code in swapped:
            function.__code__ = code
        # Held until their weak references are gone, whose callbacks would look for the ids.
        new = [code for ref in tracker.seen if (code := ref()) is not None and id(code) not in met]
        tracker.seen[:] = [ref for ref in tracker.seen if id(ref()) in met]
        for code in new:
            tracker.seen_ids.discard(id(code))
            C._dynamo.eval_frame.reset_code(code)


def _has_state(code: types.CodeType) -> bool:
    """Outside torch, a function with no cache entry may be marked as skipped."""
    is_foreign = owner(code.co_filename) in ("user", "library")
    return is_foreign or bool(C._dynamo.eval_frame._debug_get_cache_entry_list(code))


def _functions_holding(codes: dict[int, types.CodeType]) -> list[tuple[types.FunctionType, types.CodeType]]:
    if not codes:
        return []
    files = {code.co_filename for code in codes.values()}

    def holds(code: Any) -> bool:
        return isinstance(code, types.CodeType) and (id(code) in codes or any(map(holds, code.co_consts)))

    functions = (thing for thing in gc.get_objects() if type(thing) is types.FunctionType)
    return [(f, f.__code__) for f in functions if f.__code__.co_filename in files and holds(f.__code__)]


def _copy_of(code: types.CodeType) -> types.CodeType:
    constants = tuple(_copy_of(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    return code.replace(co_consts=constants)


@contextmanager
def _quiet() -> Iterator[None]:
    """What the compiler would log is in the stage, and the code's own warnings came with the eager run."""
    with ExitStack() as stack:
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if name.startswith(_NOISY_LOGGERS) and isinstance(logger, logging.Logger):
                stack.enter_context(patched(logger, "disabled", True))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield
