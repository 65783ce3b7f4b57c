"""Whose rounding made the error: walks a tape backward, repeating each call in float32.

With `d` the error of the outputs, `d / |d|²` is sent backward. A call's share is the inner product
of its result's gradient with what its own rounding added. The user's autograd graph has no part in
this, so it also passes through `no_grad`, `detach`, custom Functions and checkpoints.
"""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import nullcontext
from typing import Any

import torch

from ...model.accuracy import CallSite
from ..internals.compat import NARROW_DTYPES, C
from ..replay.rng import RngReplay
from ..replay.tape import Held, Tape, TapedCall, results_of
from ..replay.upcast import full_float32, map_arguments, widened
from ..stats.distance import Distance, at_least_float32, distance, is_finite, plain, squares, without_masks


class _Gradients:
    """One buffer for each piece of memory, so that views and writes need no rules of their own."""

    def __init__(self) -> None:
        self._buffers: dict[int | None, torch.Tensor] = {}

    def add(self, held: Held, gradient: torch.Tensor) -> None:
        if held.storage is None or not gradient.numel():
            return
        gradient = plain(gradient.conj() if held.tensor.is_conj() else gradient)
        if (buffer := self._buffers.get(held.address)) is None:
            count = held.storage.nbytes() // held.tensor.dtype.to_real().itemsize
            buffer = self._buffers[held.address] = gradient.new_zeros(count, dtype=torch.float32)
        size, strides, offset = held.layout
        if expanded := [dim for dim, step in enumerate(strides) if step == 0 and size[dim] > 1]:
            gradient = gradient.sum(expanded, keepdim=True)
        if _overlaps(gradient.shape, strides):
            places = torch.arange(len(buffer), device=buffer.device).as_strided(gradient.shape, strides, offset)
            buffer.index_add_(0, places.reshape(-1), gradient.float().reshape(-1))
        else:
            buffer.as_strided(gradient.shape, strides, offset).add_(gradient)

    def take(self, entry: TapedCall) -> dict[int, torch.Tensor]:
        """The gradients of a call's results. What lay in their memory before has none."""
        taken = {}
        for position, held in entry.results.items():
            if (buffer := self._buffers.get(held.address)) is not None and _is_inexact(held.tensor):
                part = buffer.as_strided(*held.layout)
                taken[position] = part.clone() if held.address in entry.written else part
                if held.address in entry.written:
                    part.zero_()
        for held in entry.results.values():
            if held.address not in entry.written:
                self._buffers.pop(held.address, None)
        return taken


class Sweep:
    """`local` and `shares` by site. `unrepeated`: the sites of calls that could not be done in float32."""

    def __init__(self, tape: Tape, draws: RngReplay) -> None:
        self.local: dict[CallSite, Distance] = defaultdict(Distance)
        self.shares: dict[CallSite, float] = defaultdict(float)
        self.unrepeated: dict[CallSite, None] = {}
        self._tape, self._draws = tape, draws
        self._gradients = _Gradients()

    def run(self, outputs: dict[str, torch.Tensor], errors: dict[str, torch.Tensor]) -> None:
        """Uses the tape up. Without `errors`, there are only local errors."""
        with torch.inference_mode(False), torch.enable_grad(), full_float32(), C.DisableTorchFunction():
            norm = math.sqrt(sum(squares(error) for error in errors.values()))
            for name, error in errors.items():
                output = outputs[name]
                held = self._tape.scalars.get(output.item()) if output.numel() == 1 else None
                if held is None or output.dtype is not torch.float64:
                    held = Held(output)
                if held.layout:
                    self._gradients.add(held, (error / norm).reshape(held.layout[0]).to(held.tensor.device))
            while self._tape.entries:
                self._visit(self._tape.entries.popitem()[1])
        for site in self.shares:
            self.shares[site] /= norm

    def _visit(self, entry: TapedCall) -> None:
        operands = entry.operands or []
        gradients = self._gradients.take(entry)
        sources = [held for held in operands if gradients and held.affected and _is_inexact(held.tensor)]
        if not (entry.in_half or sources) or not any(_is_inexact(held.tensor) for held in entry.results.values()):
            return
        if not entry.is_repeatable or not all(held.is_intact for held in (*operands, *entry.results.values())):
            self.unrepeated[entry.site] = None
            return
        try:
            leaves = {id(held): _in_float32(held.tensor).requires_grad_() for held in sources}
            exact = self._repeat(entry, leaves)
            if entry.in_half:
                self._measure(entry, exact, gradients)
            pairs = [(exact[at], _shaped(g, exact[at])) for at, g in gradients.items() if exact[at].requires_grad]
            if pairs and leaves:
                results, seeds = zip(*pairs, strict=True)
                found = torch.autograd.grad(results, list(leaves.values()), seeds, allow_unused=True)
                for held, gradient in zip({id(held): held for held in sources}.values(), found, strict=True):
                    if gradient is not None:
                        self._gradients.add(held, gradient.nan_to_num(0, 0, 0))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            self.unrepeated[entry.site] = None  # A kernel for half precision only, or one with no derivative.

    def _repeat(self, entry: TapedCall, leaves: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        def operand(item: Any) -> Any:
            if not isinstance(item, Held):
                return item
            tensor = leaves[id(item)] if id(item) in leaves else _in_float32(item.tensor)
            return tensor.clone() if item.address in entry.written else tensor

        kwargs = {name: item for name, item in entry.kwargs.items() if name != "out"}
        func, args, kwargs = widened(entry.func, *map_arguments(operand, entry.args, kwargs))
        with self._draws.again(*entry.generator) if entry.generator else nullcontext(), C._EnableTorchFunction():
            result = func(*args, **kwargs)
        return results_of(func, args, kwargs, result)

    def _measure(self, entry: TapedCall, exact: list[torch.Tensor], gradients: dict[int, torch.Tensor]) -> None:
        if "empty" in entry.site.call:
            return
        for position, held in entry.results.items():
            if not _is_inexact(held.tensor):
                continue
            found = distance(held.tensor, exact[position])
            is_telling = math.isfinite(found.difference) and found.reference
            if is_telling or all(is_finite(operand.tensor) for operand in entry.operands or ()):
                self.local[entry.site] += found
            if found.difference and position in gradients:
                self.shares[entry.site] += _effect(gradients[position], plain(held.tensor), plain(exact[position]))


def output_errors(outputs: dict[str, torch.Tensor], reference: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        name: without_masks(plain(outputs[name]), plain(wanted))[0]
        for name, wanted in reference.items()
        if name in outputs and _is_inexact(wanted)
    }


def _effect(gradient: torch.Tensor, rounded: torch.Tensor, exact: torch.Tensor) -> float:
    product = (at_least_float32(rounded) - exact).mul_(gradient)
    total = product.sum().item()
    # An infinite error where nothing depends on it, as under a mask, has no effect.
    return total if math.isfinite(total) else product.masked_fill_(gradient == 0, 0).sum().item()


def _in_float32(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in NARROW_DTYPES:
        return tensor.float()
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def _shaped(gradient: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_complex(gradient.contiguous()) if result.is_complex() else gradient).to(result.dtype)


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _overlaps(size: Any, strides: tuple[int, ...]) -> bool:
    """Whether two elements may lie in the same place, as the windows of `unfold` do."""
    reach = 0
    for step, count in sorted(zip(strides, size, strict=True)):
        if count > 1 and step <= reach:
            return True
        reach += step * (count - 1)
    return False
