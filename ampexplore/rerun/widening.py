"""Formats for a whole run, in which half-precision weights, inputs and casts have another dtype."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from ..recorder.eager.calls import call_name
from ..runtime.internals.compat import BACKWARD_CALLS, HALF_DTYPES, NARROW_DTYPES
from ..runtime.internals.modes import torch_function_off
from ..runtime.internals.ops import Args, Kwargs
from .stand_ins import StandIns
from .upcast import full_float32, map_arguments, reads_bits, widened

Fetch = Callable[[torch.Tensor], torch.Tensor]

# These need none of a tensor's values.
_OF_IDENTITY = frozenset(
    """
    dtype shape device layout ndim itemsize requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_mps is_xpu
    is_sparse is_nested is_quantized size dim numel len element_size is_floating_point is_complex get_device
    register_hook register_post_accumulate_grad_hook
    """.split()
)


class AllInFloat32:
    """Each half-precision weight or input has a stand-in for the run, and is itself left alone.

    `is_reference`: it shows what the code would give with more precision, and is no change that a user could make.
    """

    dtype = torch.float32
    is_reference = True
    region: Callable[[], AbstractContextManager[None]] = staticmethod(full_float32)  # Around calls and backward.
    stand_ins: StandIns

    def __init__(self) -> None:
        self.narrow = HALF_DTYPES  # A run adds float8, if its casts can be left out.

    def __call__(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        with self.region():
            func, args, kwargs = self.converted(func, args, kwargs)
            return func(*args, **kwargs)

    def begin(self, stack: ExitStack, stand_ins: StandIns) -> None:
        """Prepare one run, which lasts as long as `stack`."""
        self.stand_ins = stand_ins
        if torch.get_default_dtype() in HALF_DTYPES:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.dtype)

    def converted(self, func: Any, args: Args, kwargs: Kwargs, is_function: bool = False) -> tuple[Any, Args, Kwargs]:
        """The call on stand-ins. A custom Function keeps its float8 operands, since it may look up their limits."""
        if reads_bits(func, args, kwargs):
            return func, args, kwargs
        args, kwargs = self._with_stand_ins(func, args, kwargs, is_function)
        narrow = HALF_DTYPES if is_function else self.narrow
        return widened(func, args, kwargs, lambda tensor: tensor, self.dtype, narrow)

    def stand_in_if_any(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.stand_ins.of(tensor) if self._needs_stand_in(tensor) else tensor

    def undo_float8(self) -> None:
        self.narrow = NARROW_DTYPES if self.dtype.itemsize > 2 else HALF_DTYPES

    def replaces(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype in self.narrow and tensor.dtype is not self.dtype

    def values(self, leaf: torch.Tensor, fetch: Fetch) -> torch.Tensor:
        return fetch(leaf).to(self.dtype)

    def first_values(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the run starts from in a tensor's place, in any dtype that holds it."""
        return tensor

    def around_backward(self, steps: list[Any]) -> AbstractContextManager[None]:
        """Entered around each run of the autograd engine, with the nodes that it may execute."""
        return nullcontext()

    def _with_stand_ins(self, func: Any, args: Args, kwargs: Kwargs, is_function: bool) -> tuple[Args, Kwargs]:
        stand_in = self.stand_ins.of if is_function else self._stand_in_for(func)

        def replaced(item: Any) -> Any:
            if not isinstance(item, torch.Tensor) or (is_function and item.is_floating_point() and item.itemsize == 1):
                return item
            return stand_in(item) if self._needs_stand_in(item) else item

        with torch_function_off():
            return map_arguments(replaced, args, kwargs)

    def _needs_stand_in(self, tensor: torch.Tensor) -> bool:
        return self.replaces(tensor) or (self.stand_ins.on_host and not (tensor.is_cpu or tensor.is_meta))

    def _stand_in_for(self, func: Any) -> Fetch:
        name, access = call_name(func), getattr(func, "__name__", "")
        if func in BACKWARD_CALLS:
            return self._for_backward
        if name == "grad":
            self.stand_ins.before_use_of_gradients()
            return self.stand_ins.asked_for_gradient if access == "__get__" else self.stand_ins.with_gradient
        if name == "requires_grad_" or access == "__set__":
            return self.stand_ins.lasting
        return self.stand_ins.identity_of if name in _OF_IDENTITY else self.stand_ins.of

    def _for_backward(self, tensor: torch.Tensor) -> torch.Tensor:
        """A leaf that needs a gradient is among the `inputs`. Any other tensor is a root or a seed."""
        return self.stand_ins.identity_of(tensor) if tensor.requires_grad else self.stand_ins.of(tensor)


class AllInBfloat16(AllInFloat32):
    """Bfloat16 wherever the code has float16: in its weights, its casts and its own autocast regions."""

    dtype, region, is_reference = torch.bfloat16, nullcontext, False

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

    def values(self, leaf: torch.Tensor, fetch: Fetch) -> torch.Tensor:
        if (source := self._sources.get(id(leaf))) is None:
            return super().values(leaf, fetch)
        return torch.empty_like(fetch(leaf), dtype=self.dtype).copy_(fetch(source))


class AllInFloat64(Unrounded):
    """It computes on the host where it can, since some devices have no float64 and most have a slow one."""

    dtype = torch.float64

    def __call__(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        if not reads_bits(func, args, kwargs):
            args, kwargs = map_arguments(lambda item: self.dtype if item is torch.float32 else item, args, kwargs)
        return super().__call__(func, args, kwargs)

    def begin(self, stack: ExitStack, stand_ins: StandIns) -> None:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(self.dtype)
        super().begin(stack, stand_ins)

    def replaces(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype is torch.float32 or super().replaces(tensor)
