"""Finds the weights and inputs of one side that the other side has rounded to half precision."""

from __future__ import annotations

from collections import defaultdict

import torch

from ..internals.compat import HALF_DTYPES
from ..internals.dispatcher import unobserved
from ..internals.storage import is_dense
from ..program.program import Program

Sources = dict[int, torch.Tensor]
_SAMPLE = 64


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
            column = part.reshape(len(part), -1)[:, 0].to(first.device, first.dtype)
            pieces = (part[start : start + len(rest)] for start in (column == first).nonzero()[:_SAMPLE, 0].tolist())
            piece = next((p for p in pieces if p.numel() >= 8 and _rounds_to(p, rest[: len(p)])), None)
            if piece is not None:
                break
        else:
            return None
        found.append(piece.to(rounded.device))
        done += len(piece)
    return found[0] if len(found) == 1 else torch.cat(found)
