"""Gets between the code and each custom autograd Function that it applies.

`Fn.apply` is often bound long before a capture, so replacing that attribute is not enough.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.autograd.function import Function, FunctionMeta, _SingleLevelFunction

from ..internals.compat import C
from ..internals.hook_points import patched
from ..internals.ops import Args, Kwargs

# The Function, its arguments, what runs it, and whether its autograd node has been made already.
Around = Callable[[Any, Args, Kwargs, Callable[[], Any], bool], Any]

_NATIVE_APPLY = vars(C._FunctionBase)["apply"]
APPLY_IS_NATIVE = vars(Function)["apply"] is _NATIVE_APPLY  # From torch 2.16 on.


def functions_intercepted(around: Around) -> AbstractContextManager[None]:
    return _around_forward(around) if APPLY_IS_NATIVE else _around_apply(around)


def _around_apply(around: Around) -> AbstractContextManager[None]:
    """`Function.apply` always goes on to this class."""

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(_NATIVE_APPLY.__get__(None, cls), *args, **kwargs)
        return around(cls, args, kwargs, run, False)

    return patched(_SingleLevelFunction, "apply", classmethod(apply))


def _around_forward(around: Around) -> AbstractContextManager[None]:
    """The native `apply` asks the class for `_backward_cls`, to make the node, and then for `forward`."""
    applying = threading.local()

    def attribute(cls: Any, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        if name == "_backward_cls":
            applying.function = cls
        if name != "forward" or getattr(applying, "function", None) is not cls:
            return found

        @functools.wraps(found)
        def forward(*args: Any, **kwargs: Any) -> Any:
            applying.function = None
            operands = args[1:] if args and isinstance(args[0], C._FunctionBase) else args
            return around(cls, operands, kwargs, functools.partial(found, *args, **kwargs), True)

        return forward

    return patched(FunctionMeta, "__getattribute__", attribute)
