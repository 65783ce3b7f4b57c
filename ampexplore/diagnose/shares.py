"""Whose rounding made the error: walks a tape backward, repeating each call in float32.

With `d` the error of the outputs, `d / |d|²` is sent backward. A call's share is the inner product
of its result's gradient with what its own rounding added. The user's autograd graph has no part in
this, so it also passes through `no_grad`, `detach`, custom Functions and checkpoints.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from ..analysis.masks import Masks
from ..model.accuracy import CallSite
from ..rerun.converted_call import CallPlace
from ..rerun.host_dropout import dropout_on_host, is_dropout
from ..rerun.rerun import Rerun
from ..rerun.rng import RngReplay
from ..rerun.tape import CallTape, Held, TapedCall
from ..rerun.upcast import full_float32, map_arguments, widened
from ..rerun.watcher import results_of
from ..runtime.internals.compat import NARROW_DTYPES
from ..runtime.internals.modes import torch_function_off, torch_function_on
from ..runtime.memory.host import moved, read_later
from ..runtime.memory.room import shortage_in
from ..runtime.stats.distance import (
    Distance,
    Later,
    all_finite_later,
    at_least_float32,
    distance,
    paired_chunks,
    plain,
    squares,
    without_masks,
)

_CPU = torch.device("cpu")


class _GradientBuffers:
    """One buffer for each piece of memory, so that views and writes need no rules of their own."""

    def __init__(self, on_host: bool) -> None:
        self._on_host = on_host
        self._buffers: dict[int | None, torch.Tensor] = {}

    def add(self, held: Held, gradient: torch.Tensor) -> None:
        if held.nbytes is None or not gradient.numel():
            return
        gradient = plain(gradient.conj() if held.is_conj else gradient)
        gradient = moved(gradient, _CPU if self._on_host else held.device)
        if (buffer := self._buffers.get(held.address)) is None:
            count = held.nbytes // held.tensor.dtype.to_real().itemsize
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


class _MeasuredShare(NamedTuple):
    """Of one result: its own error, whether its operands were finite, and its effect on the outputs."""

    site: CallSite
    error: Distance
    had_finite_operands: Later[bool]
    effect: Later[float] | None


class Sweep:
    """`local` and `shares` by site. `unrepeated`: the sites of calls that could not be done in float32.

    `on_host`: the device has no room, so it is left only the calls that no other can make.
    """

    def __init__(self, tape: CallTape, draws: RngReplay, masks: Masks, on_host: bool) -> None:
        self.local: dict[CallSite, Distance] = defaultdict(Distance)
        self.shares: dict[CallSite, float] = defaultdict(float)
        self.unrepeated: dict[CallSite, None] = {}
        self._tape, self._draws, self._masks, self._on_host = tape, draws, masks, on_host
        self._gradients = _GradientBuffers(on_host)
        self._measured: list[_MeasuredShare] = []

    def run(self, errors: dict[str, torch.Tensor]) -> None:
        """Uses the tape up. Without the `errors` of the outputs, there are only local errors."""
        with torch.inference_mode(False), torch.enable_grad(), full_float32(), torch_function_off():
            norm = math.sqrt(sum(squares(error) for error in errors.values()))
            for name, error in errors.items():
                if (held := self._tape.outputs[name]).layout:
                    self._gradients.add(held, (error / norm).reshape(held.layout[0]).float())
            while self._tape.entries:
                self._visit(self._tape.entries.popitem()[1])
        for site, own_error, had_finite_operands, effect in self._measured:
            if _is_telling(own_error) or had_finite_operands():
                self.local[site] += own_error
            if own_error.difference and effect:
                self.shares[site] += effect() / norm

    def _visit(self, entry: TapedCall) -> None:
        operands = entry.operands or []
        gradients = self._gradients.take(entry)
        sources = {id(held): held for held in operands if gradients and held.affected and _is_inexact(held.tensor)}
        if not (entry.in_half or sources) or not any(_is_inexact(held.tensor) for held in entry.results.values()):
            return
        is_intact = all(held.is_intact for held in (*operands, *entry.results.values()))
        if not (entry.is_repeatable and is_intact):
            self.unrepeated[entry.site] = None
        elif not self._tried(entry, list(sources.values()), gradients, in_float32=True):
            # A kernel for half precision only hides its own error, but those of earlier calls still pass through it.
            self.unrepeated[entry.site] = None
            if sources:
                self._tried(entry, list(sources.values()), gradients, in_float32=False)

    def _tried(
        self, entry: TapedCall, sources: list[Held], gradients: dict[int, torch.Tensor], in_float32: bool
    ) -> bool:
        """Repeat a call, measure it, and pass its results' gradients on. False if it refuses, or has no derivative."""
        try:
            leaves = {id(held): self._operand(entry, held, in_float32).requires_grad_() for held in sources}
            results = self._repeat(entry, leaves, in_float32)
            if entry.in_half and in_float32:
                self._measure(entry, results, gradients)
            wanted = {at: gradient for at, gradient in gradients.items() if results[at].requires_grad}
            if wanted and leaves:
                found = _gradients_of(list(leaves.values()), results, wanted, in_float32)
                del results, leaves
                for held, gradient in zip(sources, found, strict=True):
                    if gradient is not None:
                        self._gradients.add(held, gradient.nan_to_num(0, 0, 0))
        except Exception as error:
            if shortage_in(error):
                raise
            return False
        return True

    def _operand(self, entry: TapedCall, held: Held, in_float32: bool) -> torch.Tensor:
        draws = entry.generator is not None and not is_dropout(entry.func, entry.args, entry.kwargs)
        stays = entry.is_kernel or draws or not self._on_host
        tensor = moved(held.tensor, held.device if stays else _CPU)
        if in_float32 and tensor.dtype in NARROW_DTYPES:
            return tensor.float()
        return tensor.clone() if tensor.is_inference() else tensor.detach()

    def _repeat(self, entry: TapedCall, leaves: dict[int, torch.Tensor], in_float32: bool) -> list[torch.Tensor]:
        def operand(item: Any) -> Any:
            if not isinstance(item, Held):
                return item
            tensor = leaves[id(item)] if id(item) in leaves else self._operand(entry, item, in_float32)
            return tensor.clone() if entry.is_kernel or item.address in entry.written else tensor

        func = entry.func
        args, kwargs = map_arguments(operand, entry.args, {k: v for k, v in entry.kwargs.items() if k != "out"})
        if in_float32:
            func, args, kwargs = widened(func, args, kwargs)
        with self._draws.again(*entry.generator) if entry.generator else nullcontext(), torch_function_on():
            if self._on_host and entry.generator and is_dropout(func, args, kwargs):
                (held,) = entry.args
                result = dropout_on_host(func, args, kwargs, CallPlace(held.device, held.tensor.dtype))
            else:
                result = func(*args, **kwargs)
        return results_of(func, args, kwargs, result)

    def _measure(self, entry: TapedCall, exact: list[torch.Tensor], gradients: dict[int, torch.Tensor]) -> None:
        if "empty" in entry.site.call:
            return
        for position, held in entry.results.items():
            if not _is_inexact(held.tensor):
                continue
            error, effect = distance(held.tensor, exact[position], self._masks.edge_of_site(entry.site)), None
            is_known = held.tensor.is_cpu and exact[position].is_cpu  # Then it can be read at once, to spare work.
            unchecked = () if is_known and _is_telling(error) else entry.operands or ()
            if position in gradients and not (is_known and not error.difference):
                effect = _effect(gradients[position], held.tensor, exact[position])
            had_finite_operands = all_finite_later(operand.tensor for operand in unchecked)
            self._measured.append(_MeasuredShare(entry.site, error, had_finite_operands, effect))


def output_errors(run: Rerun, reference: Rerun, masks: Masks, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """The difference of each of these outputs from float32's, if it is floating."""
    pairs = {name: (run.outputs[name], reference.outputs[name]) for name in names if name in run.outputs}
    return {
        name: without_masks(plain(output), plain(wanted), masks.edge_of_output(name))[0]
        for name, (output, wanted) in pairs.items()
        if _is_inexact(wanted)
    }


def _is_telling(error: Distance) -> bool:
    return math.isfinite(error.difference) and error.reference > 0


def _effect(gradient: torch.Tensor, rounded: torch.Tensor, exact: torch.Tensor) -> Later[float]:
    """The inner product of the gradient with what rounding added."""
    gradient, totals = moved(gradient, exact.device), []
    for (mine, wanted), (weights, _) in zip(
        paired_chunks(rounded, exact), paired_chunks(gradient, rounded), strict=True
    ):
        product = (at_least_float32(mine) - wanted).mul_(weights)
        # An infinite error where nothing depends on it, as under a mask, has no effect.
        if not product.is_cpu or not math.isfinite(total := product.sum()):
            total = product.masked_fill_(weights == 0, 0).sum()
        totals.append(total)
    read = read_later(*totals)
    return lambda: sum(read())


def _gradients_of(
    leaves: list[torch.Tensor], results: list[torch.Tensor], given: dict[int, torch.Tensor], in_float32: bool
) -> list[torch.Tensor | None]:
    """The gradients of a call's operands, from those of its results. Half precision gets them scaled into its range."""
    seeds = [moved(gradient, results[at].device) for at, gradient in given.items()]
    scale = None
    if not in_float32:
        scale = torch.stack([seed.abs().max() for seed in seeds]).max().clamp(min=torch.finfo(torch.float32).tiny)
        seeds = [seed / scale for seed in seeds]
    roots = [results[at] for at in given]
    found = torch.autograd.grad(roots, leaves, list(map(_shaped, seeds, roots)), allow_unused=True)
    return [gradient if gradient is None or scale is None else gradient.float() * scale for gradient in found]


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
