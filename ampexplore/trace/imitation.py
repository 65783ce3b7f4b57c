"""Another device's autocast, applied to CPU tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.amp import autocast_mode

from . import cast_lists as lists
from .compat import C, key_set, patched
from .ops import Args, Kwargs, Op, tensors_among

_AUTOCAST_CPU = key_set("AutocastCPU")
_HALVES = (torch.float16, torch.bfloat16)
_MATRIX_KERNELS = frozenset(
    "mm addmm bmm baddbmm addbmm mv addmv dot convolution _convolution convolution_backward".split()
)


def is_eligible(tensor: torch.Tensor, device: str) -> bool:
    """Whether autocast may cast a tensor."""
    return tensor.is_floating_point() and tensor.dtype is not torch.float64 and tensor.device.type == device


def cast_target(op: Any, policy: lists.Policy, device: str, args: Args) -> torch.dtype | None:
    """The dtype that autocast runs an op in."""
    low = torch.get_autocast_dtype(device)
    if policy.name == lists.LOWER:
        return low
    if policy.name == lists.PROMOTE:
        full = any(tensor.dtype is torch.float32 for tensor in _promoted_operands(op, device, args))
        return torch.float32 if full else low
    return None if policy.name in (lists.BANNED, lists.OWN_RULE) else torch.float32


def _promoted_operands(op: Any, device: str, args: Args) -> list[torch.Tensor]:
    """Optional tensors, such as a bias, are cast but have no say in the dtype."""
    pairs = zip(op._schema.arguments, args, strict=False)
    required = tensors_among(arg for slot, arg in pairs if "Optional" not in str(slot.type))
    return [tensor for tensor in required if is_eligible(tensor, device)]


class Imitation:
    """Does what the C++ autocast kernels of `rules` would, and makes regions for that device count."""

    def __init__(self, rules: str) -> None:
        self._rules = rules
        self._weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def run(self, op: Any, policy: lists.Policy, target: Any, args: Args, kwargs: Kwargs) -> Any:
        if policy.name == lists.BANNED:
            raise RuntimeError(policy.detail)
        if policy.name == lists.PROMOTE:
            _refuse_the_other_half(_promoted_operands(op, "cpu", args))
        with C._ExcludeDispatchKeyGuard(_AUTOCAST_CPU):
            if policy.name in (lists.SET_DTYPE, lists.APPEND_DTYPE):
                if target and is_eligible(args[0], "cpu"):
                    return _run_in_float32(op, policy, args, kwargs)
            elif target:
                # GCC evaluates the C++ kernel's arguments from right to left.
                kwargs = {name: self._cast(kwargs[name], target) for name in reversed(kwargs)}
                args = tuple(reversed([self._cast(arg, target) for arg in reversed(args)]))
            return op(*args, **kwargs)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._cast(item, dtype) for item in value]
        if not isinstance(value, torch.Tensor) or not is_eligible(value, "cpu") or value.dtype is dtype:
            return value
        is_weight = value.dtype is torch.float32 and value.requires_grad and value.is_leaf
        may_cache = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (is_weight and may_cache) or value._is_view():
            return value.to(dtype)
        if id(value) not in self._weights:
            with torch.enable_grad():
                self._weights[id(value)] = value, value.to(dtype)
        return self._weights[id(value)][1]

    @contextmanager
    def installed(self) -> Iterator[None]:
        rules, region = self._rules, torch.autocast
        init, enter, leave = region.__init__, region.__enter__, region.__exit__
        stock_cast, stock_clear = autocast_mode._cast, torch.clear_autocast_cache

        @functools.wraps(init)
        def init_anywhere(
            self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
        ) -> None:
            # The stock constructor turns a region off when its device is missing.
            init(self, device_type, dtype, enabled and device_type != rules, cache_enabled)
            if device_type == rules:
                self._enabled = enabled

        # Code names the device either as a literal or as `x.device.type`, so the two are one here.
        def mirror(device: str) -> None:
            if device in ("cpu", rules):
                other = rules if device == "cpu" else "cpu"
                torch.set_autocast_enabled(other, torch.is_autocast_enabled(device))
                torch.set_autocast_dtype(other, torch.get_autocast_dtype(device))

        def enter_both(self: Any) -> Any:
            enter(self)
            mirror(self.device)
            return self

        def leave_both(self: Any, *exception: Any) -> Any:
            swallowed = leave(self, *exception)
            mirror(self.device)
            return swallowed

        def cast_inputs(value: Any, device_type: str, dtype: torch.dtype) -> Any:
            return stock_cast(value, "cpu" if device_type == rules else device_type, dtype)

        def clear_cache() -> None:
            self._weights.clear()
            stock_clear()

        with ExitStack() as stack:
            stack.callback(self._weights.clear)
            stack.enter_context(patched(region, "__init__", init_anywhere))
            stack.enter_context(patched(region, "__enter__", torch._disable_dynamo(enter_both)))
            stack.enter_context(patched(region, "__exit__", torch._disable_dynamo(leave_both)))
            stack.enter_context(patched(autocast_mode, "_cast", cast_inputs))
            stack.enter_context(patched(torch, "clear_autocast_cache", clear_cache))
            mirror(rules)
            yield


def _refuse_the_other_half(operands: list[torch.Tensor]) -> None:
    for tensor in operands:
        if tensor.dtype is torch.float32:
            return
        if tensor.dtype is not torch.get_autocast_dtype("cpu"):
            raise RuntimeError("Unexpected floating ScalarType in at::autocast::prioritize")


def _run_in_float32(op: Any, policy: lists.Policy, args: Args, kwargs: Kwargs) -> Any:
    """Ask an op that takes a `dtype` for float32, instead of casting its operand."""
    slots = op._schema.arguments
    given = {slot.name: slot.default_value for slot in slots if slot.has_default_value()}
    given |= {slot.name: arg for slot, arg in zip(slots, args, strict=False)} | kwargs
    given["dtype"] = torch.float32
    op = policy.detail or op
    slots = op._schema.arguments
    return op(
        *(given[slot.name] for slot in slots if not slot.kwarg_only),
        **{slot.name: given[slot.name] for slot in slots if slot.kwarg_only},
    )


def run_like_tensor_cores(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op; a half-precision matmul or convolution is computed in float32 and rounded once."""
    dtypes = {tensor.dtype for tensor in tensors_among(args)} if op.base in _MATRIX_KERNELS else set()
    if len(dtypes) != 1 or (half := dtypes.pop()) not in _HALVES or op.writes or "dtype" in op.name:
        return op.overload(*args, **kwargs)
    with C._ExcludeDispatchKeyGuard(_AUTOCAST_CPU):
        result = op.overload(*(a.float() if isinstance(a, torch.Tensor) else a for a in args), **kwargs)
    if isinstance(result, torch.Tensor):
        return result.to(half)
    return tuple(None if part is None else part.to(half) for part in result)
