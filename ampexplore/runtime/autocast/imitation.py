"""Another device's autocast, applied to CPU tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..emulation import attention, emulating
from ..emulation.host import is_host_scalar
from ..emulation.remarks import Remarks
from ..internals.dispatcher import autocast_key, key_set, keys_off
from ..internals.hook_points import hook
from ..internals.kernels import onednn_off
from ..internals.ops import Args, Kwargs, schema_of, tensors_among
from ..internals.tensors import is_view
from . import cast_lists as lists


def is_eligible(tensor: torch.Tensor, device: str) -> bool:
    """Whether autocast may cast a tensor."""
    if not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return False
    return tensor.device.type == device and not is_host_scalar(tensor)


def cast_target(op: Any, policy: lists.Policy, device: str, args: Args) -> torch.dtype | None:
    """The dtype that autocast runs an op in."""
    low = torch.get_autocast_dtype(device)
    if policy.name == lists.LOWER:
        return low
    if policy.name == lists.PROMOTE:
        full = any(tensor.dtype is torch.float32 for tensor in _promoted_operands(op, device, args))
        return torch.float32 if full else low
    if policy.name == lists.OWN_RULE:
        return policy.detail
    return None if policy.name == lists.BANNED else torch.float32


def _promoted_operands(op: Any, device: str, args: Args) -> list[torch.Tensor]:
    """Optional tensors, such as a bias, are cast but have no say in the dtype."""
    pairs = zip(schema_of(op).arguments, args, strict=False)
    required = tensors_among(arg for slot, arg in pairs if "Optional" not in str(slot.type))
    return [tensor for tensor in required if is_eligible(tensor, device)]


class Imitation:
    """Does what the C++ autocast kernels of `rules` would, for code that may name that device."""

    def __init__(self, rules: str) -> None:
        self._rules = rules
        self.remarks = Remarks(rules)
        self._keys = key_set("AutocastCPU", autocast_key(rules))
        self._weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def run(self, op: Any, policy: lists.Policy, target: Any, args: Args, kwargs: Kwargs) -> Any:
        if policy.name == lists.BANNED:
            raise RuntimeError(policy.detail)
        if policy.name == lists.PROMOTE:
            _refuse_the_other_half(_promoted_operands(op, "cpu", args))
        with keys_off(self._keys):
            if policy.name in (lists.SET_DTYPE, lists.APPEND_DTYPE):
                if target and is_eligible(args[0], "cpu"):
                    return _run_in_float32(op, policy, args, kwargs)
            elif target:
                # GCC evaluates the C++ kernel's arguments from right to left.
                cached = policy.name != lists.OWN_RULE
                kwargs = {name: self._cast(kwargs[name], target, cached) for name in reversed(kwargs)}
                args = tuple(reversed([self._cast(arg, target, cached) for arg in reversed(args)]))
            if op is attention.SDPA and self._rules == "cuda":
                return attention.attend(*args, **kwargs)
            if policy.name == lists.OWN_RULE and op.namespace == "aten":
                with onednn_off():  # Its RNN kernels exist in half precision on some processors only.
                    return op(*args, **kwargs)
            return op(*args, **kwargs)

    def _cast(self, value: Any, dtype: torch.dtype, cached: bool) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._cast(item, dtype, cached) for item in value]
        if not isinstance(value, torch.Tensor) or not is_eligible(value, "cpu") or value.dtype is dtype:
            return value
        is_weight = value.dtype is torch.float32 and value.requires_grad and value.is_leaf
        may_cache = cached and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (is_weight and may_cache) or is_view(value):
            return value.to(dtype)
        if id(value) not in self._weights:
            with torch.enable_grad():
                self._weights[id(value)] = value, value.to(dtype)
        return self._weights[id(value)][1]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._weights.clear)
            self.remarks = stack.enter_context(emulating(self._rules))
            if self._rules == "cuda":
                stack.enter_context(attention.intercepted())
            hook(stack, "torch.clear_autocast_cache")(self._clear_cache)
            yield

    def _clear_cache(self, stock: Any) -> None:
        self._weights.clear()
        stock()


def _refuse_the_other_half(operands: list[torch.Tensor]) -> None:
    for tensor in operands:
        if torch.float32 in (tensor.dtype, torch.get_autocast_dtype("cpu")):
            return
        if tensor.dtype is not torch.get_autocast_dtype("cpu"):
            raise RuntimeError("Unexpected floating ScalarType in at::autocast::prioritize")


def _run_in_float32(op: Any, policy: lists.Policy, args: Args, kwargs: Kwargs) -> Any:
    """Ask an op that takes a `dtype` for float32, instead of casting its operand."""
    slots = schema_of(op).arguments
    given = {slot.name: slot.default_value for slot in slots if slot.has_default_value()}
    given |= {slot.name: arg for slot, arg in zip(slots, args, strict=False)} | kwargs
    given["dtype"] = torch.float32
    op = policy.detail or op
    slots = schema_of(op).arguments
    return op(
        *(given[slot.name] for slot in slots if not slot.kwarg_only),
        **{slot.name: given[slot.name] for slot in slots if slot.kwarg_only},
    )
