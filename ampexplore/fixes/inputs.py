"""The same step on other inputs, which are made from its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.structures import map_tensors
from ..runtime.memory import host
from ..runtime.program.program import Program

Variation = Callable[[torch.Tensor], torch.Tensor]
Varied = Literal["inputs", "embeddings"]

_JITTER = 0.1
_PERIOD = 1021  # A prime, so that rows of any usual length get different factors.


def scaled(factor: float) -> Variation:
    return lambda tensor: tensor * factor


def jittered(seed: int) -> Variation:
    """Each element shrinks by up to a tenth, so that zeros, signs and bounds hold."""

    def vary(tensor: torch.Tensor) -> torch.Tensor:
        with unobserved():
            draws = torch.rand(
                _PERIOD, generator=torch.Generator().manual_seed(seed), device="cpu", dtype=torch.float32
            )
            factors = host.moved(1 - _JITTER * draws, tensor.device).repeat(tensor.numel() // _PERIOD + 1)
            factors = factors[: tensor.numel()].view(tensor.shape)
        return (tensor * factors).to(tensor.dtype)

    return vary


class Inputs:
    """Varies the floating-point arguments of a step, or in a recorded loop those of its models, and all embeddings.

    After a run, `varied` has those of the two kinds that it met.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._applies_to: Callable[[torch.Tensor, Varied], bool] = _holds_data
        self.varied: set[Varied] = set()

    def converted(self, dtype: torch.dtype) -> Program:
        """Masks and labels are converted too."""
        self._applies_to = lambda tensor, kind: kind == "inputs" and tensor.is_floating_point()
        return self.under(lambda tensor: tensor.to(dtype))

    def under(self, variation: Variation) -> Program:
        program = self._program

        def step(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._varied(variation, "inputs", (args, kwargs))
            return program.fn(*args, **kwargs)

        return replace(program.variant(), fn=step, region=partial(self._hooked, variation))

    @contextmanager
    def _hooked(self, variation: Variation) -> Iterator[None]:
        def vary_arguments(module: nn.Module, args: Any, kwargs: Any) -> Any:
            return self._varied(variation, "inputs", (args, kwargs))

        def vary_result(module: nn.Module, args: Any, result: Any) -> Any:
            return self._varied(variation, "embeddings", result)

        roots = self._program.names.modules()
        inner = {part for root in roots for child in root.children() for part in child.modules()}
        with self._program.region(), ExitStack() as stack:
            for module in {*roots, *inner}:
                if isinstance(module, nn.Embedding):
                    stack.enter_context(module.register_forward_hook(vary_result))
                elif self._program.is_taped and module not in inner and next(module.parameters(), None) is not None:
                    stack.enter_context(module.register_forward_pre_hook(vary_arguments, with_kwargs=True))
            yield

    def _varied(self, variation: Variation, kind: Varied, given: Any) -> Any:
        def vary(tensor: torch.Tensor) -> torch.Tensor:
            if not self._applies_to(tensor, kind):
                return tensor
            self.varied.add(kind)
            return variation(tensor)

        return map_tensors(vary, given)


def _holds_data(tensor: torch.Tensor, kind: Varied) -> bool:
    """Weights and scalars do not, nor what another model has computed, nor masks: zeros and one other number."""
    if kind == "embeddings":
        return True
    with unobserved():
        if type(tensor) is not torch.Tensor or tensor.grad_fn or tensor.layout != torch.strided or tensor.is_nested:
            return False
        if not tensor.is_floating_point() or tensor.itemsize == 1 or not tensor.numel() or not tensor.dim():
            return False
        low, high = torch.aminmax(tensor)
        is_mask = ((tensor == low) | (tensor == high)).all() & ((low == 0) | (high == 0))
        return not is_mask
