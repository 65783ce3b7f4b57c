"""The wide run, which gives the true result for the very values that the op got, and the jitter of its operands."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..rerun.upcast import widened
from ..runtime.internals.ops import Args
from .example import Example, Tensors

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_BESIDE_ZERO = 1e-9  # Far enough to break a tie after a softmax, and too near for a usual epsilon to notice.


def widened_to(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with the same values."""
    if type(tensor) is not torch.Tensor:
        return tensor
    if tensor.dtype in _NARROW:
        tensor = tensor.to(dtype)
    elif tensor.dtype is torch.complex64 and dtype is torch.float64:
        tensor = tensor.to(torch.complex128)
    return tensor.contiguous() if tensor.layout is torch.strided else tensor


class InFloat64(TorchFunctionMode):
    """Keeps a reference in float64 where it calls `.float()`, names a narrower dtype, or reads a narrower constant."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        func, args, kwargs = widened(func, args, kwargs or {}, torch.Tensor.double, torch.float64, _NARROW)
        return func(*args, **kwargs)

    @classmethod
    @contextmanager
    def region(cls) -> Iterator[None]:
        before = torch.get_default_dtype()
        try:
            torch.set_default_dtype(torch.float64)
            with cls():
                yield
        finally:
            torch.set_default_dtype(before)


class Jitter:
    """Moves each element by up to one `roundoff`. The opposite `sign` moves each the other way.

    Unlike a real rounding, it parts equal numbers and moves zeros. So one of the two signs breaks a tie, or takes the
    side of a kink, in the way that the reference does not.
    """

    def __init__(self, roundoff: float, seed: int, sign: int) -> None:
        self._step = sign * roundoff
        self._generator = torch.Generator().manual_seed(seed)

    def operands(self, example: Example, tensors: Tensors) -> Tensors:
        moved = dict(tensors)
        for operand in example.floats:
            tensor = tensors[operand.name]
            if operand.is_plain and not operand.is_discrete:
                moved[operand.name] = self.moved(tensor)
        return moved

    def moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        drawn = torch.rand(tensor.shape, generator=self._generator, dtype=torch.float32, device="cpu")
        share = (2 * drawn - 1).to(tensor) * self._step
        return torch.where(tensor == 0, share.sign() * _BESIDE_ZERO, tensor * (1 + share))
