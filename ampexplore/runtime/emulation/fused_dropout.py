"""Switches off the dropout within fused attention and cuDNN's RNNs, for runs that are compared with each other.

Half and float32 attention take different kernels, which draw different masks from the same seed. cuDNN draws an
RNN's masks from a state of its own. Either would pass for a gross rounding error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..internals.dispatcher import wrapped_composite
from . import attention

_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@contextmanager
def switched_off() -> Iterator[None]:
    """The calls are changed before they choose a kernel, so that backward and an unfused float32 twin follow."""
    with ExitStack() as stack:
        stack.enter_context(attention.intercepted(keeps_dropout=False))
        for name in _RNNS:
            for op in (getattr(torch.ops.aten, name).input, getattr(torch.ops.aten, name).data):
                stack.enter_context(wrapped_composite(op, _without_dropout))
        yield


def _without_dropout(stock: Callable[..., Any], *args: Any) -> Any:
    """The probability is an RNN's only float argument."""
    return stock(*(0.0 if isinstance(arg, float) else arg for arg in args))
