"""Gives the example other sizes. Dimensions that are equal in it change together, and so do arguments of that size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from ...analysis.words import listing
from ...runtime.internals.structures import all_tensors
from ..conditions import Condition, Family
from ..example import Example, Operand
from ..survey import Structure
from .values import is_permutation, picked, redrawn

Sizes = Mapping[int, int]  # The new size of the dimensions that have each size in the example.


class Resizer:
    """`groups` are the sizes that can change, and `fixed` those that cannot, with the operand that holds each.

    A dimension of size 1 may be there to broadcast. So the group 1 has only leading dimensions, of a batch of one.
    """

    def __init__(self, example: Example, structure: Structure) -> None:
        self._example, self._structure = example, structure
        self._operands = [one for one in example.varying if not one.places]
        self.fixed: dict[int, Operand] = {}
        for operand in example.operands.values():
            for size in self._sizes_held_by(operand):
                self.fixed.setdefault(size, operand)
        sizes = [size for operand in self._operands for size in operand.tensor.shape if size > 1]
        first = next(iter(self._operands), None)
        if first and first.tensor.dim() > 1 and len(first.tensor) == 1:
            sizes.insert(0, 1)
        self.fixed = {size: operand for size, operand in self.fixed.items() if size > 1 and size in sizes}
        self.groups = [size for size in dict.fromkeys(sizes) if size not in self.fixed]

    def _sizes_held_by(self, operand: Operand) -> list[int]:
        tensor = operand.tensor
        if operand not in self._operands or any(all_tensors(vars(tensor))):  # Such as a weight's `main_grad`.
            return [] if tensor.is_nested else list(tensor.shape)
        if operand not in self._structure.kept:
            return []
        held = [size for dimension, size in enumerate(tensor.shape) if dimension not in self._structure.kept[operand]]
        if _is_index(operand):  # Offsets divide up the least size that holds them.
            sizes = [size for other in self._operands for size in other.tensor.shape if size >= int(tensor.max())]
            held += sorted(sizes)[:1]
        return held

    @property
    def with_ones(self) -> list[str]:
        """The paths of the operands with a dimension of size 1 that does not change."""
        skipped = 1 if 1 in self.groups else 0
        return [operand.path for operand in self._operands if 1 in operand.tensor.shape[skipped:]]

    @property
    def first_shape(self) -> torch.Size:
        return next(operand.tensor.shape for operand in self._operands if operand.tensor.dim())

    def shape_of(self, operand: Operand, sizes: Sizes) -> list[int]:
        shape = list(operand.tensor.shape)
        is_batched = len(shape) > 1
        return [
            sizes.get(size, size) if size > 1 or (axis == 0 and is_batched) else 1 for axis, size in enumerate(shape)
        ]

    def elements(self, sizes: Sizes) -> int:
        """Of the largest operand."""
        return max(math.prod(self.shape_of(operand, sizes)) for operand in self._operands)

    def with_multiples(self, size: int, factor: int) -> Sizes:
        """For sizes that depend on each other, as a packed projection's and its halves' do."""
        return {other: other * factor for other in self.groups if other % size == 0 and size > 1} or {size: factor}

    def conditions(self, base: Condition, sizes: Sizes) -> Iterator[Condition]:
        """The ways to give the example these sizes, the likeliest first."""
        resized = self._with_shapes(base, {operand: self.shape_of(operand, sizes) for operand in self._operands})
        indices = [operand for operand in self._structure.free(self._operands) if _is_index(operand)]
        for operand in indices:
            if (limit := _limit_of_indices(operand, sizes)) is not None:
                resized = resized.then([operand], f"{{0}}.clamp(max={limit})")
        stretched = resized
        for operand in indices:
            if template := self._stretched(operand, sizes):
                stretched = stretched.then([operand], template)
        # An argument that equals a size most likely is that size.
        numbers = {old: new for old, new in sizes.items() if self._example.has_size_argument(old)}
        yield replace(stretched, numbers=numbers)
        if stretched is not resized:
            yield replace(resized, numbers=numbers)

    def rising(self, condition: Condition, sizes: Sizes, size: int) -> Condition:
        """The same, with the largest values at the end of one dimension. Drawn values have them in every block."""
        for operand in self._structure.scalable(self._example.activations)[:1]:
            shape = list(operand.tensor.shape)
            if size in shape and size > 1:
                trailing = ", None" * (len(shape) - 1 - shape.index(size))
                condition = condition.then(
                    [operand], f"{{0}} * torch.linspace(0.5, 1, {sizes[size]}).to({{0}})[:{trailing}]"
                )
        return condition

    def not_square(self, base: Condition) -> Iterator[Condition]:
        """A square matrix hides a mix-up of its two sizes. This changes one dimension, counted from either end."""
        for size in self.groups:
            if size == 1 or all(list(operand.tensor.shape).count(size) < 2 for operand in self._operands):
                continue
            rank = max(operand.tensor.dim() for operand in self._operands)
            for axis in (*range(-1, -rank - 1, -1), 0):
                shapes = {operand: list(operand.tensor.shape) for operand in self._operands}
                for shape in shapes.values():
                    if -len(shape) <= axis < len(shape) and shape[axis] == size:
                        shape[axis] = 2 * size
                if any(size in shape and 2 * size in shape for shape in shapes.values()):
                    yield self._with_shapes(base, shapes)

    def _with_shapes(self, base: Condition, shapes: dict[Operand, list[int]]) -> Condition:
        changed = {operand: shape for operand, shape in shapes.items() if shape != list(operand.tensor.shape)}
        name = ", ".join(f"{operand.path} {shape}" for operand, shape in changed.items())
        phrase = listing([f"{operand.path} of shape {shape}" for operand, shape in changed.items()])
        condition = base.variant(Family.SIZE, name, f"With {phrase}")
        for operand, shape in changed.items():
            tensor = operand.tensor
            # A table with a leading 1, such as RoPE's cosines, may be meant to be the same for the whole batch.
            is_common = len(tensor) == 1 < shape[0] and not tensor.requires_grad and operand is not self._operands[0]
            if operand not in self._structure.kept and not is_common:
                condition = condition.then([operand], redrawn(operand, shape))
                continue
            for dimension, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
                if old != new:
                    condition = condition.then([operand], picked(dimension, f"torch.arange({new}) % {old}"))
        return condition

    def _stretched(self, operand: Operand, sizes: Sizes) -> str | None:
        """A template that spreads indices, such as labels, over a dimension that has grown."""
        largest = int(operand.tensor.max())
        old = min((size for size in self.groups if size > largest), default=0)
        if sizes.get(old, 0) <= old or 2 * largest < old or is_permutation(operand):
            return None
        return f"torch.where({{0}} > 0, ({{0}} + 1) * {sizes[old]} // {old} - 1, {{0}})"


def _is_index(operand: Operand) -> bool:
    return operand.tensor.dtype in (torch.int32, torch.int64)


def _limit_of_indices(operand: Operand, sizes: Sizes) -> int | None:
    """The largest value that is safe where a dimension has shrunk. Lengths may equal its size, and indices may not."""
    largest = int(operand.tensor.max())
    limits = [new if largest == old else new - 1 for old, new in sizes.items() if new <= largest <= old]
    return min(limits, default=None)
