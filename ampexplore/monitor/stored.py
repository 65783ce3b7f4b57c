"""What a script keeps from step to step: weights, buffers, averages and the state of its optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..model.graph import Site
from ..runtime.internals import frames
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.ranks import local
from ..runtime.internals.storage import is_dense
from .finite_checks import all_finite, has_nan_or_overflow
from .observation import can_observe


class Spoilt(NamedTuple):
    """`site` is the line that has just written it, if that was seen."""

    name: str
    site: Site | None = None


class StoredChecks:
    """Tells which stored tensor has gone bad. One that held inf or NaN when it was first met is meant to."""

    def __init__(self) -> None:
        self._modules = WeakIdKeyDictionary()  # The names of each one's tensors that were finite.
        self._written: dict[int, tuple[torch.Tensor, torch.Tensor, Site | None]] = {}  # With the sum before.

    def meet_modules(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module not in self._modules and can_observe():
                with unobserved():
                    tensors = _readable(_tensors_of(module))
                bad = () if all_finite(tensors.values()) else [n for n, t in tensors.items() if not all_finite([t])]
                self._modules[module] = tensors.keys() - bad

    def before_write(self, tensors: Iterable[torch.Tensor]) -> None:
        """These may belong to no module. They are held until the next `spoilt`."""
        with unobserved():
            for tensor in _readable(enumerate(tensors)).values():
                if id(tensor) not in self._written:
                    self._written[id(tensor)] = tensor, _total_of(tensor), frames.caller_site()

    def spoilt(self, optimizers: Iterable[Any]) -> Spoilt | None:
        """The first tensor that now holds NaN or +inf."""
        with unobserved():
            named = list(self._named(optimizers))
        written, self._written = self._written.values(), {}
        if all_finite([*(tensor for _, tensor in named), *(tensor for tensor, *_ in written)]):
            return None
        names = {id(tensor): name for name, tensor in named}
        for tensor, total, site in written:
            if all_finite([total]) and has_nan_or_overflow(tensor):
                return Spoilt(names.get(id(tensor), "a stored tensor"), site)
        return next((Spoilt(name) for name, tensor in named if has_nan_or_overflow(tensor)), None)

    def _named(self, optimizers: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor]]:
        for module, names in list(self._modules.items()):
            tensors = _readable(pair for pair in _tensors_of(module) if pair[0] in names)
            yield from ((f"`{name}` of {type(module).__name__}", tensor) for name, tensor in tensors.items())
        for optimizer in optimizers:
            for weight, state in getattr(optimizer, "state", {}).items():
                # A single number there may be a bound or a best value, which starts at inf.
                for name, tensor in _readable(state.items() if isinstance(state, dict) else ()).items():
                    if tensor.dim() or (isinstance(weight, torch.Tensor) and not weight.dim()):
                        yield f"`{name}` of {type(optimizer).__name__}", tensor


def _total_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().sum(dtype=torch.float32)


def _tensors_of(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _readable(named: Iterable[tuple[Any, Any]]) -> dict[Any, torch.Tensor]:
    """This rank's part of the plain float tensors. A sharded model frees the memory of some."""
    parts = ((name, local(thing)) for name, thing in named if isinstance(thing, torch.Tensor))
    return {
        name: tensor
        for name, tensor in parts
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_floating_point() and tensor.itemsize > 1
        if is_dense(tensor) and not tensor.is_meta and tensor.untyped_storage().nbytes()
    }
