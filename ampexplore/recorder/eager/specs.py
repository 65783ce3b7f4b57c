"""The form of a call's arguments, without their values, and fake tensors of that form."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ...model.dtypes import name_of
from ...runtime.internals.fakes import FakeTensorMode
from ...runtime.internals.hook_points import patched
from ...runtime.internals.ops import Args, Kwargs
from ...runtime.internals.trees import tree_leaves

_TORCH_CONSTANTS = (torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format)
_PLAIN = frozenset([int, float, bool, complex, str, type(None), type(...), *_TORCH_CONSTANTS])
_Tensor, _STRIDED = torch.Tensor, torch.strided
_new: Any = tuple.__new__  # A third of the cost of a NamedTuple's own constructor.


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    device: torch.device
    requires_grad: bool


class Invocation(NamedTuple):
    """A function or operator, and its arguments with a `TensorSpec` for each tensor."""

    func: Any
    args: list[Any]
    kwargs: Kwargs

    @property
    def key(self) -> tuple[Any, str]:
        """Equal for equal invocations. The arguments themselves would take 1, 1.0 and True for one."""
        return self.func, repr(self[1:])

    def tensors(self) -> list[TensorSpec]:
        leaves = tree_leaves(self[1:], is_leaf=lambda item: isinstance(item, TensorSpec))
        return [leaf for leaf in leaves if isinstance(leaf, TensorSpec)]

    def arguments(self, make: Callable[[TensorSpec], torch.Tensor]) -> tuple[Args, Kwargs]:
        return tuple(_built(self.args, make)), {name: _built(item, make) for name, item in self.kwargs.items()}


class _NoSpec(Exception):
    pass


def invocation(func: Any, args: Args, kwargs: Kwargs) -> Invocation | None:
    """None if an argument is more than a dense tensor or a plain value: it could keep tensors alive."""
    try:
        named = dict(zip(kwargs, _specs(kwargs.values()), strict=True)) if kwargs else {}
        return _new(Invocation, (func, _specs(args), named))
    except (_NoSpec, RuntimeError):  # Nested tensors, and some subclasses, have no strides.
        return None


def _specs(items: Iterable[Any]) -> list[Any]:
    """This runs for every op of a capture, so the common cases take no further call."""
    specs = []
    for item in items:
        kind = type(item)
        if kind in _PLAIN:
            specs.append(item)
        elif isinstance(item, _Tensor) and item.layout is _STRIDED:
            specs.append(_new(TensorSpec, (item.dtype, item.shape, item.stride(), item.device, item.requires_grad)))
        elif isinstance(item, list):
            specs.append(_specs(item))
        elif isinstance(item, tuple):
            specs.append(tuple(_specs(item)))
        elif kind is slice and all(type(end) in _PLAIN for end in (item.start, item.stop, item.step)):
            specs.append(item)
        elif kind is torch.Generator:
            specs.append(None)
        elif kind.__module__ == "numpy" and not item.shape:
            specs.append(item.item())
        else:
            raise _NoSpec
    return specs


def _built(item: Any, make: Callable[[TensorSpec], torch.Tensor]) -> Any:
    if isinstance(item, TensorSpec):
        return make(item)
    return type(item)(_built(part, make) for part in item) if type(item) in (tuple, list) else item


def blank(spec: TensorSpec) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)


def fake_mode() -> FakeTensorMode:
    """It never falls back on running a real kernel."""
    return FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)


def dtypes_in(thing: Any) -> tuple[str, ...]:
    return tuple(name_of(leaf.dtype) for leaf in tree_leaves(thing) if isinstance(leaf, torch.Tensor))


def trouble(error: Exception) -> str:
    """Why something could not be traced on fake tensors, in a line."""
    kind = type(error).__name__
    if "DataDependent" in kind or "DynamicOutputShape" in kind or "Cannot cast FakeTensor" in str(error):
        return "it depends on the values of its tensors"
    if kind == "UnsupportedOperatorException" or "no fake impl" in str(error):
        return "it has no fake kernel (see torch.library.register_fake)"
    first_line = str(error).strip().partition("\n")[0]
    return f"{kind}: {first_line[:200].rstrip('.')}"


@contextmanager
def quiet() -> Iterator[None]:
    """Torch logs each fake kernel that raises, and warns again of what the user's own run has warned of."""
    with warnings.catch_warnings(), patched(logging.getLogger(FakeTensorMode.__module__), "disabled", True):
        warnings.simplefilter("ignore")
        yield
