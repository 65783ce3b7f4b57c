"""The reference runs of a comparison: in float32 from the unrounded weights, and in float64."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ..internals.compat import HALF_DTYPES, C
from ..internals.dispatcher import unobserved
from ..internals.ops import Args, Kwargs
from ..internals.storage import is_dense
from ..program.program import Program
from ..replay.upcast import map_arguments
from ..replay.widening import AllInFloat32

Sources = dict[int, torch.Tensor]
_SAMPLE = 64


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


def unrounded(program: Program, other: Program) -> Sources:
    """By id, for each half-precision weight or input, the other side's that it was rounded from.

    Without these, `model.half()` would differ from `model` in float32 too, and hide any fault smaller than that.
    """
    sources: Sources = {}
    with unobserved():
        mine, theirs = (
            [t for t, _ in p.names.named() if is_dense(t) and t.is_floating_point()] for p in (program, other)
        )
        for dtype in HALF_DTYPES:
            rounded = [tensor for tensor in mine if tensor.dtype is dtype and tensor.numel()]
            finer = [t for t in theirs if torch.finfo(t.dtype).eps < torch.finfo(dtype).eps] if rounded else []
            by_shape = defaultdict(list)
            for tensor in finer:
                by_shape[tensor.shape].append(tensor)
            for tensor in rounded:
                source = next((t for t in by_shape[tensor.shape] if _rounds_to(t, tensor)), None)
                if source is not None or (source := _from_rows(tensor, finer)) is not None:
                    sources[id(tensor)] = source
    return sources


def _rounds_to(fine: torch.Tensor, rounded: torch.Tensor) -> bool:
    """Two half formats may each be rounded from a third, so one step apart is near enough."""
    limits, exact = torch.finfo(rounded.dtype), fine.dtype not in HALF_DTYPES
    for count in (_SAMPLE, None):
        x, y = (tensor.detach().reshape(-1)[:count].to(rounded.device) for tensor in (fine, rounded))
        if not (torch.equal(x.to(y.dtype), y) if exact else x.float().allclose(y.float(), limits.eps, 2.0**-24)):
            return False
    return True


def _from_rows(rounded: torch.Tensor, finer: list[torch.Tensor]) -> torch.Tensor | None:
    """The source of a tensor that is transposed, fused from several or split off from one."""
    parts = [tensor.detach() for tensor in finer if tensor.dim() == rounded.dim() > 0 and tensor.numel()]
    parts += [part.t() for part in parts if part.dim() == 2]
    parts = [part for part in parts if part.shape[1:] == rounded.shape[1:]]
    found, done = [], 0
    while done < len(rounded):
        rest = rounded[done:]
        first = rest[:1].reshape(-1)[0]
        for part in parts:
            column = part[(slice(None), *[0] * (part.dim() - 1))].to(first.device, first.dtype)
            pieces = (part[start : start + len(rest)] for start in (column == first).nonzero()[:_SAMPLE, 0].tolist())
            piece = next((p for p in pieces if p.numel() >= 8 and _rounds_to(p, rest[: len(p)])), None)
            if piece is not None:
                break
        else:
            return None
        found.append(piece.to(rounded.device))
        done += len(piece)
    return found[0] if len(found) == 1 else torch.cat(found)
