"""A float32 run whose weights, inputs and gradients are disturbed as much as one rounding would.

How far that moves a result shows what no format of that precision could avoid. The ops in between are left alone, since
to disturb them would excuse the very faults that are looked for.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..runtime.internals.autograd import AccumulateGrad
from ..runtime.internals.dispatcher import unobserved
from ..runtime.program.names import Names
from ..runtime.stats.distance import chunks
from ..runtime.stats.ranges import has_plain_values
from .widening import AllInFloat32, Fetch

_GOLDEN = (math.sqrt(5) - 1) / 2


class Jittered(AllInFloat32):
    """All in float32, with a jitter of one `roundoff`.

    The jitter is a real rounding, so equal numbers move alike, as they do in half precision. It is made on a grid that
    the `seed` stretches, since the format's own would do nothing to weights that are half precision already.
    Buffers are left alone: they hold tables such as RoPE's frequencies, which need not be rounded.
    """

    def __init__(self, names: Names, roundoff: float, seed: int) -> None:
        super().__init__()
        self._given = {
            id(tensor) for tensor, (_, role) in names.named() if role != "buffer" and has_plain_values(tensor)
        }
        self._roundoff, self._stretch = roundoff, 1 + (seed * _GOLDEN) % 1

    def replaces(self, tensor: torch.Tensor) -> bool:
        return super().replaces(tensor) or (tensor.dtype is torch.float32 and id(tensor) in self._given)

    def values(self, leaf: torch.Tensor, fetch: Fetch) -> torch.Tensor:
        if id(leaf) not in self._given:
            return super().values(leaf, fetch)
        values = fetch(leaf).to(self.dtype, copy=True)
        mean = values.mean() if values.numel() > 1 and not isinstance(leaf, nn.Parameter) else None
        for piece in _pieces(values):
            step = self._rounding_of(piece)
            if mean is not None:
                # An input that is all but constant, as timestamps are, must not be rounded. So that excuses nothing.
                step *= ((piece - mean) / piece).abs_().nan_to_num_(1).clamp_(max=1)
            piece += step.masked_fill_(piece == piece.round(), 0)  # Whole numbers may be labels, positions or masks.
        return values

    def first_values(self, tensor: torch.Tensor) -> torch.Tensor:
        is_jittered = id(tensor) in self._given and self.replaces(tensor)
        return self.values(tensor, torch.Tensor.detach) if is_jittered else tensor

    @contextmanager
    def around_backward(self, steps: list[Any]) -> Iterator[None]:
        """A weight's gradient is a sum, which may cancel. So its terms are disturbed, where they come in."""
        with ExitStack() as stack:
            for step in _readers_of_leaves(steps):
                stack.callback(step.register_prehook(self._disturb).remove)
            yield

    def _disturb(self, gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
        return tuple(None if gradient is None else self._disturbed(gradient) for gradient in gradients)

    def _disturbed(self, gradient: torch.Tensor) -> torch.Tensor:
        with unobserved():
            if not (gradient.is_floating_point() and has_plain_values(gradient)):
                return gradient
            step = gradient.clone()
            for piece in _pieces(step):
                piece.copy_(self._rounding_of(piece))
        return step.add_(gradient)  # Autograd must see this, for the sake of second derivatives.

    def _rounding_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """What rounding adds to each element. Dekker's split keeps the leading bits, whatever the exponent."""
        stretched = tensor * self._stretch
        shifted = stretched * (2 * self._roundoff / torch.finfo(tensor.dtype).eps + 1)
        rounded = shifted.sub_(shifted - stretched)
        return rounded.sub_(stretched).div_(self._stretch).nan_to_num_(0, 0, 0)


def _pieces(copy: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Views of all the memory of a new tensor, so that arithmetic on it needs little more."""
    return chunks(copy.as_strided([copy.numel()], [1]))


def _readers_of_leaves(steps: list[Any]) -> list[Any]:
    """The steps of backward at which a leaf, or a view or a function of it alone, meets other operands."""

    def operands(step: Any) -> list[Any]:
        return [earlier for earlier, _ in step.next_functions if earlier is not None]

    def is_of_one_leaf(step: Any) -> bool:
        while len(earlier := operands(step)) == 1:
            step = earlier[0]
        return isinstance(step, AccumulateGrad)

    joins = [step for step in steps if len(operands(step)) > 1]
    return [step for step in joins if any(map(is_of_one_leaf, operands(step)))]
