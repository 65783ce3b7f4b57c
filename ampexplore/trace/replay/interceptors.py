"""Function modes that change the precision of a run: of all its calls, or of some."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.function import Function, _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.weak import WeakIdKeyDictionary

from ...model.accuracy import CallSite
from ..eager.calls import call_name
from ..eager.functions import APPLY_IS_NATIVE
from ..internals import function_mode
from ..internals.compat import HALF_DTYPES, C
from ..internals.dispatcher import unobserved
from ..internals.hook_points import patched
from ..internals.ops import Args, Kwargs, Op, tensors_among
from .sites import Locator
from .upcast import full_float32, map_arguments, targets, widened

_ATTENTION = "multi_head_attention_forward"  # The eager stage names the calls within it.


class Interceptor(TorchFunctionMode):
    """Sees each call of a rerun. Subclasses change it in `call`, or take notes."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    def hook(self, stack: ExitStack) -> None:
        """Install patches for the length of the run."""
        stack.enter_context(patched(torch.overrides, "has_torch_function", self._has_other_overrides))

    def before_op(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> None:
        """An operator that is no view is about to run."""

    def original(self, leaf: torch.Tensor) -> torch.Tensor:
        """The user's tensor that this one stands in for."""
        return leaf

    def hook_scripts(self, stack: ExitStack) -> None:
        """No mode sees TorchScript, so each call of it is handed over as one call."""

        def seen(stock: Any) -> Any:
            def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
                func: Any = partial(stock, script)
                if not self.is_active_here():
                    return func(*args, **kwargs)
                func.__name__ = f"TorchScript {script.name}"
                with self.absent():
                    return self.call(func, args, kwargs)

            return call

        for kind in (C.ScriptFunction, C.ScriptMethod):
            stack.enter_context(patched(kind, "__call__", seen(kind.__call__)))

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Torch takes a mode off while it is handling `backward`, but recomputed calls must meet it again."""
        with C._EnableTorchFunction(), nullcontext() if self.is_active_here() else self:
            yield

    def is_active_here(self) -> bool:
        return self in _get_current_function_mode_stack()

    def absent(self) -> AbstractContextManager[Any]:
        is_on_top = _get_current_function_mode_stack()[-1:] == [self]
        return torch.overrides._pop_mode_temporarily() if is_on_top else nullcontext()

    def _has_other_overrides(self, operands: Any) -> bool:
        """Transformer layers leave their fast path for any mode, and must not for this one."""
        with self.absent():
            return function_mode.has_other_overrides(operands)


class _Widening(Interceptor):
    """Each half-precision weight or input has a stand-in of `dtype` for the run, and is itself left alone."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._stand_ins = WeakIdKeyDictionary()
        self._originals: dict[int, torch.Tensor] = {}

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        func, args, kwargs = widened(func, args, kwargs, self._stand_in, self._dtype)
        return func(*args, **kwargs)

    def hook(self, stack: ExitStack) -> None:
        super().hook(stack)
        self.hook_scripts(stack)
        if torch.get_default_dtype() in HALF_DTYPES:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)

        # No mode sees a custom Function, and autograd would round its gradients to its inputs' dtypes.
        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.is_active_here():
                _, args, kwargs = widened(None, args, kwargs, self._stand_in, self._dtype)
            return vars(C._FunctionBase)["apply"].__get__(None, cls)(*args, **kwargs)

        stack.enter_context(patched(Function if APPLY_IS_NATIVE else _SingleLevelFunction, "apply", classmethod(apply)))

    def original(self, leaf: torch.Tensor) -> torch.Tensor:
        return self._originals.get(id(leaf), leaf)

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


class AllInFloat32(_Widening):
    """`leak` is the first operator that computed in half precision all the same, where no mode reaches."""

    def __init__(self) -> None:
        super().__init__(torch.float32)
        self.leak: str | None = None

    def before_op(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> None:
        if op.kind == "op" and not self.leak and any(tensor.dtype in HALF_DTYPES for tensor in tensors):
            self.leak = op.name

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        with full_float32():
            return super().call(func, args, kwargs)

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        with super().in_backward(), full_float32():
            yield


class NoisyWeights(AllInFloat32):
    """All in float32, with each weight matrix disturbed as much as rounding to `dtype` would.

    Real rounding would do nothing to weights that are half precision already.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._noise = 0.36 * torch.finfo(dtype).eps  # The mean relative half-step between its numbers.
        self._generator = torch.Generator().manual_seed(0)
        self._disturbed: set[int] = set()

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        with C.DisableTorchFunction():
            args, kwargs = map_arguments(lambda x: self._stand_in(x) if self._is_weight(x) else x, args, kwargs)
        return super().call(func, args, kwargs)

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


class AllInBfloat16(_Widening):
    """Bfloat16 wherever the code has float16: in its weights, its casts and its own autocast regions."""

    def __init__(self, devices: Iterable[str]) -> None:
        super().__init__(torch.bfloat16)
        self._devices = set(devices)

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        for device in self._devices:
            torch.set_autocast_dtype(device, torch.bfloat16)
        return super().call(func, args, kwargs)


class Pins(Interceptor):
    """Runs the calls of some sites in float32. Their results stay float32.

    A call that writes into a half-precision tensor is left as it is: the tensor's dtype is its maker's.
    """

    def __init__(self, locator: Locator, sites: Iterable[CallSite] = ()) -> None:
        super().__init__()
        self.locator = locator
        self.sites: dict[CallSite, None] = {}
        self._calls: set[str] = set()
        for site in sites:
            self.add(site)

    def add(self, site: CallSite) -> None:
        self.sites[site] = None
        self._calls.update((site.call, _ATTENTION))

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return in_float32(func, args, kwargs) if self.pin_of(call_name(func)) else func(*args, **kwargs)

    def pin_of(self, call: str) -> CallSite | None:
        """The pin that applies to a call that is being made now."""
        if call not in self._calls:
            return None
        location = self.locator.locate(call)
        here = location.site
        if here in self.sites:
            return here
        for site in self.sites:
            if (
                (site.call == here.call or here.call == _ATTENTION)
                and (site.module == here.module or location.module_unknown)
                and (site[2:] in (here[2:], self.locator.fallback) or location.in_stock_module)
            ):
                return site
        return None


class StandingPins(function_mode.TransparentFunctionMode):
    """The same, for the user's own runs."""

    def __init__(self, pins: Pins) -> None:
        super().__init__()
        self._pins = pins

    def rewritten(self, func: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        return (in_float32, (func, args, kwargs), {}) if self._pins.pin_of(call_name(func)) else (func, args, kwargs)


def writes_half(func: Any, args: Args, kwargs: Kwargs) -> bool:
    with C.DisableTorchFunction():
        return any(target.dtype in HALF_DTYPES for target in targets(func, args, kwargs))


def in_float32(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if writes_half(func, args, kwargs):
        return func(*args, **kwargs)
    wide_func, wide_args, wide_kwargs = widened(func, args, kwargs)
    with full_float32():
        result = wide_func(*wide_args, **wide_kwargs)
    if call_name(func) in ("batch_norm", "instance_norm"):
        _keep_statistics(tensors_among(args, kwargs.values()), tensors_among(wide_args, wide_kwargs.values()))
    return result


def _keep_statistics(given: list[torch.Tensor], wide: list[torch.Tensor]) -> None:
    """A norm has updated the float32 copies of half-precision running statistics."""
    with C.DisableTorchFunction():
        for tensor, copy in zip(given[1:], wide[1:], strict=True):
            if copy is not tensor and not isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                tensor.copy_(copy)
