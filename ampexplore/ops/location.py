"""Says where in a tensor an error lies: "in the last 3 columns", or "in all of it, by a factor of 1.02"."""

from __future__ import annotations

import math

import torch

from ..analysis.words import count, figure, listing
from ..runtime.stats.distance import plain

_FIT = 0.2  # A factor explains an error if it leaves at most this share of it.
_MOST = 0.7  # With this share of the elements, an error is everywhere.


def located(got: torch.Tensor, truth: torch.Tensor, allowed: float) -> str:
    """A sentence on a result that has the right shape and the wrong values."""
    is_whole = not (truth.is_floating_point() or truth.is_complex())
    if truth.is_complex():
        got, truth = (tensor.detach().cpu().to(torch.complex128) for tensor in (got, truth))
    else:
        got, truth = (plain(tensor).cpu().double() for tensor in (got, truth))
    is_spoilt = got.isfinite() != truth.isfinite()
    if is_spoilt.any():
        return f"That is so in {_region(is_spoilt)}."
    got, truth = got.nan_to_num(0, 0, 0), truth.nan_to_num(0, 0, 0)
    if not got.any():
        return "It is all zeros."
    if is_whole:
        return f"The error lies in {_region(got != truth)}."
    if factor := _factor(got, truth):
        return f"All of it is off by a factor of {factor}."
    apart = (got - truth).abs()
    is_wrong = apart > allowed * torch.maximum(truth.abs(), truth.abs().square().mean().sqrt())
    if not is_wrong.any() or truth.numel() == 1:
        return ""
    is_worst = apart > apart.max() / 10
    if apart[is_worst].norm() > _MOST * apart.norm() and is_worst.sum() < is_wrong.sum() and _patterns(is_worst):
        return f"Most of the error lies in {_region(is_worst)}."
    region = _region(is_wrong)
    if not got[is_wrong].any():
        return f"The error lies in {region}, where the op gives zeros."
    if is_wrong.sum() > 2 and (factor := _factor(got[is_wrong], truth[is_wrong])):
        return f"The error lies in {region}, by a factor of {factor}."
    return f"The error lies in {region}."


def _factor(got: torch.Tensor, truth: torch.Tensor) -> str | None:
    """The number that `truth` must be multiplied by, if that explains most of the error."""
    if truth.numel() < 2 or not truth.any():
        return None
    factor = float((got * truth.conj()).sum().real / truth.norm() ** 2)
    # A factor near zero fits whatever has nothing in common with the truth.
    left, error = (got - factor * truth).norm(), (got - truth).norm()
    if left > _FIT * min(error, got.norm()):
        return None
    about = "about " if left > _FIT / 4 * error else ""
    if abs(factor - 1) >= 0.1:
        return about + figure(factor)
    return f"{about}{1 + float(f'{factor - 1:.2g}'):.10g}"


def _region(is_wrong: torch.Tensor) -> str:
    if parts := _patterns(is_wrong):
        return " of ".join(reversed(parts))
    wrong, total = int(is_wrong.sum()), is_wrong.numel()
    return "all of it" if wrong >= _MOST * total else f"{wrong:,} of its {total:,} elements, all over it"


def _patterns(is_wrong: torch.Tensor) -> list[str]:
    """The indices of the wrong elements, along each dimension in which they form a pattern."""
    parts = []
    for dimension, size in enumerate(is_wrong.shape):
        indices = is_wrong.movedim(dimension, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        # Among scattered errors, a slice may be free of them by chance.
        is_telling = 2 * len(indices) <= size or _is_dense_in_its_box(is_wrong)
        if indices and is_telling and (part := _indices(indices, size, *_noun(dimension, is_wrong.dim()))):
            parts.append(part)
    return parts


def _is_dense_in_its_box(is_wrong: torch.Tensor) -> bool:
    sides = [int(is_wrong.movedim(axis, 0).reshape(size, -1).any(1).sum()) for axis, size in enumerate(is_wrong.shape)]
    return int(is_wrong.sum()) >= _MOST * math.prod(sides)


def _noun(dimension: int, rank: int) -> tuple[str, str]:
    """What a slice is called, and what follows its number."""
    if rank == 1:
        return "element", ""
    if dimension == rank - 1:
        return "column", ""
    if dimension == rank - 2:
        return "row", ""
    return "slice", f" along dimension {dimension}"


def _indices(indices: list[int], size: int, noun: str, along: str) -> str | None:
    """None if they are all, or if they form no pattern."""
    first, last, number = indices[0], indices[-1], len(indices)
    if number == size:
        return None
    if last - first + 1 == number:
        if last == size - 1 or first == 0:
            end = "first" if first == 0 else "last"
            return f"the {end} {noun if number == 1 else count(number, noun)}{along}"
        return f"{noun} {first}{along}" if number == 1 else f"{noun}s {first} to {last}{along}"
    step = indices[1] - first
    if number > 3 and indices == list(range(first, size, step)):
        return f"{noun}s {first}, {first + step}, {first + 2 * step} and so on{along}"
    if number <= 3 and 2 * number <= size:
        return f"{noun}s {listing([str(index) for index in indices])}{along}"
    return None
