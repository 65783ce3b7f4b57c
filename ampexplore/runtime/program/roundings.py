"""Notes which line rounds a tensor to half precision before the first step, and what that costs a table.

Each small tensor that is computed from rounded values gets a twin, which the same calls compute in float32.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...model.dtypes import name_of
from ...model.evidence import Rounding
from ...model.op_names import CAST_CALLS, MOVING_CALLS, RESHAPING_CALLS
from ..internals import frames, function_mode
from ..internals.compat import HALF_DTYPES, never_compile
from ..internals.dispatcher import AUTOCAST_KEYS, keys_off, unobserved
from ..internals.ops import Args, Kwargs, tensors_among
from ..internals.structures import map_tensors
from ..internals.tensors import version_of

_ARITHMETIC_CALLS = frozenset(
    """
    add radd sub rsub mul rmul div truediv rtruediv rdiv neg pow rpow reciprocal sqrt rsqrt square exp log sin cos tanh
    sigmoid abs clamp outer einsum matmul mm bmm cumsum cumprod
    """.split()
)
_MAKING_CALLS = frozenset("arange linspace logspace tensor as_tensor cuda cpu detach repeat_interleave".split())
# Each gives the same result every time, and writes nothing, so it can be called once more.
_PURE = CAST_CALLS | RESHAPING_CALLS | MOVING_CALLS | _ARITHMETIC_CALLS | _MAKING_CALLS
_LARGEST_TABLE, _MOST_TWINS = 2**22, 64

_noted = WeakIdKeyDictionary()


def rounding_of(tensor: torch.Tensor) -> Rounding | None:
    """None if nothing is known, or if a table has been written since."""
    rounding, version = _noted.get(tensor, (None, None))
    return rounding if version is None or version == version_of(tensor) else None


@dataclass(slots=True)
class _Twin:
    """`size` is the greatest magnitude that `rounding` rounded. `version` is that of the tensor itself."""

    values: torch.Tensor
    rounding: Rounding
    size: float
    version: int


class Roundings(TorchFunctionMode):
    """Follows the calls of this thread from now until `close`. It changes none of them."""

    def __init__(self) -> None:
        super().__init__()
        self._twins = WeakIdKeyDictionary()
        self._is_closed = False
        self.__enter__()

    def close(self) -> None:
        function_mode.remove(self)
        self._is_closed = True
        with unobserved():
            for tensor, twin in list(self._twins.items()):
                if twin.version == version_of(tensor):
                    _noted[tensor] = replace(twin.rounding, error=_distance(tensor, twin.values)), twin.version
        self._twins.clear()

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or self._is_closed:
            return result
        name = getattr(func, "__name__", "").strip("_")
        if (name in _PURE or name == "copy") and isinstance(result, torch.Tensor):
            with suppress(Exception):  # Then nothing is known of this tensor.
                self._follow(name, func, args, kwargs, result)
        return result

    def _follow(self, name: str, func: Any, args: Args, kwargs: Kwargs, result: torch.Tensor) -> None:
        operands = tensors_among(args, kwargs.values())
        if name == "copy":
            self._follow_copy(*operands[:2])
        elif any(isinstance(tensor, nn.Parameter) for tensor in operands):
            if name in CAST_CALLS and result.dtype in HALF_DTYPES and args[0].dtype != result.dtype:
                _noted[args[0]] = _here(name, result.dtype), None  # A module gives the result to this parameter.
        elif _is_table(result) and all(result is not tensor for tensor in operands):  # A write gives its operand.
            self._make_twin(name, func, args, kwargs, operands, result)

    def _follow_copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """As in `load_state_dict`. Either side may be the narrow one."""
        self._twins.pop(target, None)
        narrow = next((tensor.dtype for tensor in (target, source) if tensor.dtype in HALF_DTYPES), None)
        if narrow and source.dtype != target.dtype and source.is_floating_point() and target.is_floating_point():
            _noted[target] = _here("copy_", narrow), None if isinstance(target, nn.Parameter) else version_of(target)

    def _make_twin(
        self, name: str, func: Any, args: Args, kwargs: Kwargs, operands: list[torch.Tensor], result: torch.Tensor
    ) -> None:
        known = {id(t): twin for t in operands if (twin := self._twins.get(t)) and twin.version == version_of(t)}
        was_half_already = any(tensor.dtype in HALF_DTYPES for tensor in operands[:1])
        if not known and (was_half_already or result.dtype not in HALF_DTYPES or len(self._twins) >= _MOST_TWINS):
            return

        def widened(thing: Any) -> Any:
            if isinstance(thing, torch.dtype):
                return torch.float32 if thing in HALF_DTYPES else thing
            if id(thing) in known:
                return known[id(thing)].values
            return thing.float() if thing.dtype in HALF_DTYPES else thing

        with keys_off(AUTOCAST_KEYS):
            wide_args, wide_kwargs = map_tensors(widened, (args, kwargs), 0, kind=(torch.Tensor, torch.dtype))
            wide = torch.Tensor.float if name in ("half", "bfloat16") else func
            values = wide(*wide_args, **wide_kwargs).to(torch.float32, copy=True)
        if known:
            source = max(known.values(), key=lambda twin: twin.size)
            self._twins[result] = _Twin(values, source.rounding, source.size, version_of(result))
        else:
            size = float(values.nan_to_num(0, 0, 0).abs().max())
            self._twins[result] = _Twin(values, _here(name, result.dtype), size, version_of(result))


never_compile(Roundings.__torch_function__)


def _is_table(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return is_plain and tensor.is_floating_point() and not tensor.requires_grad and 0 < tensor.numel() <= _LARGEST_TABLE


def _here(call: str, dtype: torch.dtype) -> Rounding:
    return Rounding("", call, name_of(dtype), frames.caller_site())


def _distance(tensor: torch.Tensor, exact: torch.Tensor) -> float:
    """Over the elements that are finite in both, since a mask may rightly become infinite."""
    exact = exact.to(tensor.device)
    finite = tensor.isfinite() & exact.isfinite()
    rounded, exact = (side.where(finite, 0).cpu().double() for side in (tensor, exact))
    return float((rounded - exact).norm() / exact.norm().clamp_min(1e-300))
