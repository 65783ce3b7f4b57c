"""Formats for a whole run, in which half-precision weights, inputs and casts have another dtype."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..eager.functions import APPLY_IS_NATIVE
from ..internals import hook_points
from ..internals.compat import HALF_DTYPES, NARROW_DTYPES, C
from ..internals.dispatcher import unobserved
from ..internals.ops import Args, Kwargs
from .upcast import full_float32, map_arguments, widened

OWNER_OF_APPLY = "Function" if APPLY_IS_NATIVE else "function._SingleLevelFunction"


class AllInFloat32:
    """Each half-precision weight or input has a stand-in for the run, and is itself left alone."""

    _dtype = torch.float32
    region: Callable[[], AbstractContextManager[None]] = staticmethod(full_float32)  # Around calls and backward.

    def __init__(self) -> None:
        self._stand_ins = WeakIdKeyDictionary()
        self._originals: dict[int, torch.Tensor] = {}
        self.narrow = HALF_DTYPES  # A run adds float8, if its casts can be left out.

    def __call__(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        with self.region():
            func, args, kwargs = widened(func, args, kwargs, self._stand_in, self._dtype, self.narrow)
            return func(*args, **kwargs)

    def hook(self, stack: ExitStack, is_active_here: Callable[[], bool]) -> None:
        if torch.get_default_dtype() in HALF_DTYPES:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)

        # No mode sees a custom Function, and autograd would round its gradients to its inputs' dtypes.
        @hook_points.hook(stack, f"torch.autograd.{OWNER_OF_APPLY}.apply")
        def apply(stock: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_active_here():  # A float8 dtype stays, since the function may look up its limits.
                _, args, kwargs = widened(None, args, kwargs, self._stand_in, self._dtype, HALF_DTYPES)
            return stock(cls, *args, **kwargs)

    def original(self, leaf: torch.Tensor) -> torch.Tensor:
        """The user's tensor that this one stands in for."""
        return self._originals.get(id(leaf), leaf)

    def undo_float8(self) -> None:
        self.narrow = NARROW_DTYPES if self._dtype.itemsize > 2 else HALF_DTYPES

    def current(self, tensor: torch.Tensor) -> torch.Tensor:
        """The stand-in of a user's tensor, or else the tensor."""
        return self._stand_ins.get(tensor, tensor)

    def _values(self, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach().to(self._dtype)

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if (known := self._stand_ins.get(tensor)) is not None:
            return known
        with torch.inference_mode(False), torch.enable_grad():
            if not tensor.is_leaf:
                wide = tensor.to(self._dtype)
            else:
                with unobserved():
                    wide = self._values(tensor)
                    if isinstance(tensor, nn.Parameter):
                        wide = nn.Parameter(wide, requires_grad=False)
                    wide.requires_grad_(tensor.requires_grad)
                if tensor.requires_grad:
                    self._originals[id(wide)] = tensor
        self._stand_ins[tensor] = wide
        return wide


class NoisyWeights(AllInFloat32):
    """All in float32, with each weight matrix disturbed as much as rounding to `dtype` would.

    Real rounding would do nothing to weights that are half precision already.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._noise = 0.36 * torch.finfo(dtype).eps  # The mean relative half-step between its numbers.
        self._generator = torch.Generator().manual_seed(0)
        self._disturbed: set[int] = set()

    def __call__(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        with C.DisableTorchFunction():
            args, kwargs = map_arguments(lambda x: self._stand_in(x) if self._is_weight(x) else x, args, kwargs)
        return super().__call__(func, args, kwargs)

    def _is_weight(self, item: Any) -> bool:
        is_plain = type(item) is nn.Parameter and id(item) not in self._disturbed
        return is_plain and item.dim() > 1 and item.dtype is torch.float32

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        self._disturbed.add(id(stand_in := super()._stand_in(tensor)))
        return stand_in

    def _values(self, leaf: torch.Tensor) -> torch.Tensor:
        if not isinstance(leaf, nn.Parameter) or leaf.dim() < 2:
            return super()._values(leaf)
        factors = torch.empty(leaf.shape, dtype=torch.float32, device="cpu")
        return (
            factors.uniform_(1 - self._noise, 1 + self._noise, generator=self._generator).to(leaf.device)
            * leaf.detach()
        )


class AllInBfloat16(AllInFloat32):
    """Bfloat16 wherever the code has float16: in its weights, its casts and its own autocast regions."""

    _dtype, region = torch.bfloat16, nullcontext

    def __init__(self, devices: Iterable[str]) -> None:
        super().__init__()
        self._devices = set(devices)

    def __call__(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        for device in self._devices:
            torch.set_autocast_dtype(device, torch.bfloat16)
        return super().__call__(func, args, kwargs)


class Unrounded(AllInFloat32):
    """A half-precision weight or input that was rounded from one of the other side's has that one's values."""

    def __init__(self, sources: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._sources = sources

    def _values(self, leaf: torch.Tensor) -> torch.Tensor:
        if (source := self._sources.get(id(leaf))) is None:
            return super()._values(leaf)
        return torch.empty_like(leaf, dtype=self._dtype).copy_(source.detach())


class AllInFloat64(Unrounded):
    _dtype = torch.float64

    def __call__(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        if func is not torch.Tensor.view or not any(isinstance(arg, torch.dtype) for arg in args):
            with C.DisableTorchFunction():
                args, kwargs = map_arguments(self._doubled, args, kwargs)
        return super().__call__(func, args, kwargs)

    def hook(self, stack: ExitStack, is_active_here: Callable[[], bool]) -> None:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(self._dtype)
        super().hook(stack, is_active_here)

    def _doubled(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor) and item.dtype is torch.float32:
            return self._stand_in(item)
        return self._dtype if item is torch.float32 else item
