"""Makes one call on copies of its operands in other dtypes or on another device, and hands back what it wrote."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from ..runtime.internals.modes import torch_function_off
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.internals.structures import map_tensors
from ..runtime.internals.tensors import version_of
from .upcast import targets
from .widening import AllInFloat32


class CallPlace(NamedTuple):
    device: torch.device
    dtype: torch.dtype


def called_at(places: list[CallPlace], func: Any, args: Args, kwargs: Kwargs, default: AllInFloat32 | None) -> Any:
    """`places` has one entry for each tensor among the arguments. `default` is the format of the rest of the run."""
    remaining = iter(places)
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # By the id of a copy: its source, and itself.

    def converted(tensor: torch.Tensor) -> torch.Tensor:
        source = default.stand_in_if_any(tensor) if default else tensor
        copy = source.to(*next(remaining))
        if copy is not source:
            copies[id(copy)] = source, copy
        return copy

    with torch_function_off():
        args, kwargs = map_tensors(converted, (args, kwargs), objects=0)
    result = func(*args, **kwargs)
    with torch_function_off():
        written = {id(tensor) for tensor in targets(func, args, kwargs)}
        for key, (source, copy) in copies.items():
            if key in written or (not copy.is_inference() and version_of(copy)):
                source.copy_(copy)
                written.add(key)
            elif not (source.requires_grad or isinstance(source, nn.Parameter)):
                _take_unseen_writes(source, copy)

        def handed_back(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in written and id(tensor) in copies:
                return copies[id(tensor)][0]
            return default.stand_in_if_any(tensor) if default and default.stand_ins.on_host else tensor

        return map_tensors(handed_back, result, objects=0)


def _take_unseen_writes(source: torch.Tensor, copy: torch.Tensor) -> None:
    """A kernel writes by address. The elements that it left alone keep their digits."""
    if source.layout is torch.strided and 0 not in source.stride():
        now = copy.detach().to(source.device)
        source.data.copy_(torch.where(now == source.to(now.dtype), source, now.to(source.dtype)))
