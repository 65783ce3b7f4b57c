"""Finds the weights and inputs of one side that the other side has rounded to half precision."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch

from ..runtime.internals.compat import HALF_DTYPES
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.storage import is_dense
from ..runtime.memory import host
from ..runtime.program.program import Program
from ..runtime.stats.distance import paired_chunks

Sources = dict[int, torch.Tensor]
Columns = dict[int, list[torch.Tensor]]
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
            starts = _starts([*rounded, *finer] if finer else [])
            columns = _first_columns([*rounded, *finer] if finer else [])
            by_shape = defaultdict(list)
            for tensor in finer:
                by_shape[tensor.shape].append(tensor)
            for tensor in rounded:
                alike = (t for t in by_shape[tensor.shape] if _is_rounded(starts[id(t)], starts[id(tensor)]))
                source = next((t for t in alike if _rounds_to(t, tensor)), None)
                if source is not None or (source := _from_rows(tensor, finer, columns)) is not None:
                    sources[id(tensor)] = source
    return sources


def _starts(tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By id, the first elements of each tensor, on the host. Most pairs are ruled out by these, with one wait."""
    found = {id(tensor): host.sent(tensor.detach().reshape(-1)[:_SAMPLE]) for tensor in tensors}
    host.wait_for_copies()
    return found


def _first_columns(tensors: list[torch.Tensor]) -> Columns:
    """By id, the first element of each row on the host, and for a matrix also that of each column."""
    found: Columns = {}
    for tensor in tensors:
        if tensor.dim() and tensor.numel():
            forms = _forms(tensor.detach())
            found[id(tensor)] = [host.sent(form.as_strided(form.shape[:1], form.stride()[:1])) for form in forms]
    host.wait_for_copies()
    return found


def _forms(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor, tensor.t()] if tensor.dim() == 2 else [tensor]


def _rounds_to(fine: torch.Tensor, rounded: torch.Tensor) -> bool:
    pieces = paired_chunks(fine, rounded)
    return bool(torch.stack([_is_rounded(x, y.to(x.device)) for x, y in pieces]).all())


def _is_rounded(fine: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
    """Two half formats may each be rounded from a third, so one step apart is near enough."""
    if fine.dtype not in HALF_DTYPES:
        return (fine.to(rounded.dtype) == rounded).all()
    return fine.float().isclose(rounded.float(), torch.finfo(rounded.dtype).eps, 2.0**-24).all()


def _from_rows(rounded: torch.Tensor, finer: list[torch.Tensor], columns: Columns) -> torch.Tensor | None:
    """The source of a tensor that is transposed, fused from several or split off from one."""
    if id(rounded) not in columns:
        return None
    alike = [tensor for tensor in finer if tensor.dim() == rounded.dim() and tensor.numel()]
    parts = [pair for tensor in alike for pair in zip(_forms(tensor.detach()), columns[id(tensor)], strict=True)]
    parts = [(part, column) for part, column in parts if part.shape[1:] == rounded.shape[1:]]
    found, done = [], 0
    while done < len(rounded):
        wanted = columns[id(rounded)][0][done:]
        pieces = (piece for part, column in parts for piece in _pieces_like(wanted, part, column))
        piece = next((p for p in pieces if _rounds_to(p, rounded[done : done + len(p)])), None)
        if piece is None:
            return None
        found.append(piece.to(rounded.device))
        done += len(piece)
    return found[0] if len(found) == 1 else torch.cat(found)


def _pieces_like(wanted: torch.Tensor, part: torch.Tensor, column: torch.Tensor) -> Iterator[torch.Tensor]:
    """The runs of rows of `part` whose first elements, which are in `column`, round to the `wanted` ones."""
    for start in (column.to(wanted.dtype) == wanted[0]).nonzero()[:_SAMPLE, 0].tolist():
        piece = part[start : start + len(wanted)]
        if piece.numel() >= 8 and _is_rounded(column[start : start + len(piece)], wanted[: len(piece)]):
            yield piece
