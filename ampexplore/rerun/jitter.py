"""A float32 run whose weights, inputs and gradients are disturbed as much as one rounding would.

How far that moves a result shows what no format of that precision could avoid. The ops in between are left alone, since
to disturb them would excuse the very faults that are looked for.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..runtime.internals.compat import C
from ..runtime.internals.dispatcher import unobserved
from ..runtime.memory import host
from ..runtime.program.names import Names
from ..runtime.stats.ranges import has_plain_values
from .widening import AllInFloat32, Fetch

_MEAN_HALF_STEP = 0.72  # Between the numbers of a format, in roundoffs.
_PERIOD = 8191  # The noise repeats after a prime number of elements, and so lines up with no row or column.
_GOLDEN_STEP = 5063


class Jittered(AllInFloat32):
    """All in float32, with a jitter of one `roundoff`. Real rounding would do nothing to weights that are half already.

    Buffers are left alone, since they hold tables such as RoPE's frequencies, which need not be rounded.
    """

    def __init__(self, names: Names, roundoff: float, seed: int) -> None:
        super().__init__()
        given = [tensor for tensor, (_, role) in names.named() if role != "buffer" and has_plain_values(tensor)]
        # A weight that is upcast for each call must get the same noise each time.
        self._numbers = {id(tensor): number for number, tensor in enumerate(given)}
        self._count = len(given)
        noise = torch.rand(_PERIOD, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
        self._noise = {noise.device: (2 * noise - 1) * _MEAN_HALF_STEP * roundoff}

    def replaces(self, tensor: torch.Tensor) -> bool:
        return super().replaces(tensor) or (tensor.dtype is torch.float32 and id(tensor) in self._numbers)

    def values(self, leaf: torch.Tensor, fetch: Fetch) -> torch.Tensor:
        exact = super().values(leaf, fetch)
        if id(leaf) not in self._numbers:
            return exact
        size = exact
        if not isinstance(leaf, nn.Parameter) and exact.numel() > 1:
            # An input that is all but constant, as timestamps are, must not be rounded. So that excuses nothing.
            size = torch.minimum(exact.abs(), (exact - exact.nanmean()).abs())
        # Whole numbers may be labels, positions or masks.
        step = self._noise_like(exact, self._numbers[id(leaf)]).mul_(size).masked_fill_(exact == exact.round(), 0)
        return torch.add(exact, step.nan_to_num_(0, 0, 0), out=torch.empty_like(exact))

    def first_values(self, tensor: torch.Tensor) -> torch.Tensor:
        is_jittered = id(tensor) in self._numbers and self.replaces(tensor)
        return self.values(tensor, torch.Tensor.detach) if is_jittered else tensor

    @contextmanager
    def around_backward(self, steps: list[Any]) -> Iterator[None]:
        """A weight's gradient is a sum, which may cancel. So its terms are disturbed, where they come in."""
        with ExitStack() as stack:
            for step in _readers_of_leaves(steps):
                stack.callback(step.register_prehook(self._disturb).remove)
            yield

    def _disturb(self, gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
        disturbed = []
        with unobserved():
            for gradient in gradients:
                if gradient is not None and gradient.is_floating_point() and has_plain_values(gradient):
                    self._count += 1
                    gradient = gradient.addcmul(gradient, self._noise_like(gradient, self._count).to(gradient.dtype))
                disturbed.append(gradient)
        return tuple(disturbed)

    def _noise_like(self, tensor: torch.Tensor, number: int) -> torch.Tensor:
        if tensor.device not in self._noise:
            self._noise[tensor.device] = host.moved(self._noise[torch.device("cpu")], tensor.device)
        start, count = number * _GOLDEN_STEP % _PERIOD, tensor.numel()
        repeated = self._noise[tensor.device].repeat((start + count) // _PERIOD + 1)
        return repeated[start : start + count].view(tensor.shape)


def _readers_of_leaves(steps: list[Any]) -> list[Any]:
    """The steps of backward at which a leaf, or a view or a function of it alone, meets other operands."""

    def operands(step: Any) -> list[Any]:
        return [earlier for earlier, _ in step.next_functions if earlier is not None]

    def is_of_one_leaf(step: Any) -> bool:
        while len(earlier := operands(step)) == 1:
            step = earlier[0]
        return isinstance(step, C._functions.AccumulateGrad)

    joins = [step for step in steps if len(operands(step)) > 1]
    return [step for step in joins if any(map(is_of_one_leaf, operands(step)))]
