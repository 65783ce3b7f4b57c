"""What counts as the result of a run, and a small sample of it by which a later run can be recognised."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...model.thresholds import FEW_ELEMENTS
from ..internals.dispatcher import unobserved
from ..internals.structures import all_tensors, named_leaves, named_tensors
from ..stats.ranges import has_plain_values

_SAMPLE = 4096
_DEEPEST_LIST = 6


def outputs_in(output: Any) -> dict[str, torch.Tensor]:
    """Its tensors and numbers, by their place. Plain objects, such as caches, count only if there is nothing else."""
    found = dict(named_tensors(output, "output")) or dict(all_tensors(output, "output"))
    found.update(_numbers_in(output, "output"))
    return found


def objects_left_out(output: Any) -> list[tuple[str, str]]:
    """The place and the class of each returned object whose tensors are not among the outputs."""
    outputs = outputs_in(output)
    return [
        (name, type(thing).__name__)
        for name, thing in named_leaves(output, "output")
        if any(place not in outputs for place, _ in all_tensors(thing, name))
    ]


def _numbers_in(thing: Any, place: str, around: tuple[int, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    """A long list of numbers, as `tolist()` gives, is one result."""
    for name, item in named_leaves(thing, place, around=around, whole=list):
        if isinstance(item, list):
            if len(numbers := _flattened(item)) < FEW_ELEMENTS:
                for index, part in enumerate(item if id(item) not in around else ()):
                    yield from _numbers_in(part, f"{name}[{index}]", (*around, id(item)))
                continue
            item = numbers
        elif not isinstance(item, (float, int, np.ndarray, np.generic)):
            continue
        array = np.array(item)  # A copy, since torch refuses negative strides.
        if array.dtype.kind in "fib":
            yield name, torch.tensor(array, dtype=torch.float64 if array.dtype.kind == "f" else None, device="cpu")


def _flattened(items: list[Any], depth: int = _DEEPEST_LIST) -> list[float]:
    """The numbers in nested lists, or none if those hold anything else."""
    if all(type(item) in (int, float, bool) for item in items):
        return items
    if not depth or not all(type(item) is list for item in items):
        return []
    parts = [_flattened(item, depth - 1) for item in items]
    is_whole = all(part or not item for part, item in zip(parts, items, strict=True))
    return [number for part in parts for number in part] if is_whole else []


def sample_of(outputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Evenly spaced elements of each dense output. They stay on its device, so that nothing waits for them."""
    with unobserved():
        return {
            name: tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE | 1].clone()
            for name, tensor in outputs.items()
            if has_plain_values(tensor)
        }
