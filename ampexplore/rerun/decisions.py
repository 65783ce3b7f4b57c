"""Has a run take its close decisions as the float32 run did.

At a choice, a threshold or the kink of a ReLU, any rounding may tip the outcome, which changes a few results wholly.
That is healthy. A run that decides alike wherever its numbers are within rounding of float32's keeps only the rest.
Such a run also sums as CUDA does where the CPU's kernels sum in half precision, which is no fault of the code either.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from ..model.op_names import CHOICES, COMPARISONS, KINKS, STEPS
from ..model.sequences import Occurrences
from ..model.thresholds import CLOSE_ROUNDOFFS, LEAST_MASK
from ..runtime.emulation.tensor_cores import summed_in_float32, sums_in_half
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.ops import Args, Kwargs, Op
from ..runtime.memory import host
from ..runtime.stats.ranges import has_plain_values
from .rng import Runner

_Kind = tuple[str, int, torch.Size]  # An op, the position of an operand, and its shape.


class Decisions:
    """The operands of the deciding ops of one run, kept on the host."""

    def __init__(self) -> None:
        self.operands: dict[_Kind, list[torch.Tensor]] = defaultdict(list)

    def run(self, op: Op, args: Args, kwargs: Kwargs, run: Runner) -> Any:
        for position in _deciding_positions(op, args, kwargs):
            with unobserved():
                operand = args[position].detach()
                kept = operand.clone() if operand.is_cpu else host.stored(operand)
            self.operands[op.base, position, operand.shape].append(kept)
        return run(args, kwargs)


class DecidingAlike:
    """For one run. The nth op of a kind is the twin of the nth in `decisions`; if it is not, nothing is close."""

    def __init__(self, decisions: Decisions, roundoff: float) -> None:
        self._operands, self._roundoff = decisions.operands, roundoff
        self._counts: Occurrences[_Kind] = Occurrences()

    def run(self, op: Op, args: Args, kwargs: Kwargs, run: Runner) -> Any:
        if sums_in_half(op, args) and args[0].is_cpu:
            with unobserved():
                return summed_in_float32(op, args, kwargs)
        changed = {}
        for position in _deciding_positions(op, args, kwargs):
            kind = op.base, position, args[position].shape
            twins = self._operands.get(kind, [])
            number = self._counts.number(kind)
            if number < len(twins):
                with unobserved():
                    changed[position] = self._where_close(op, args[position], twins[number])
        if not changed:
            return run(args, kwargs)
        # The op runs in float32, since rounding the operand again would undo the change.
        with unobserved():
            wide = [changed.get(position, arg.float() if _is_float(arg) else arg) for position, arg in enumerate(args)]
        results = run(tuple(wide), kwargs)
        dtype = torch.result_type(args[0], args[1]) if op.base in KINKS else args[0].dtype
        with unobserved():
            if isinstance(results, torch.Tensor):
                return results.to(dtype) if _is_float(results) else results
            return tuple(result.to(dtype) if _is_float(result) else result for result in results)

    def _where_close(self, op: Op, own: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
        is_rounded, own, twin = own.dtype is not torch.float32, own.float(), host.moved(twin, own.device).float()
        data = twin.masked_fill(twin < -LEAST_MASK, torch.nan)
        size = (data - data.nanmean()).square().nanmean().sqrt() if twin.numel() > 1 else twin.abs()
        if op.base in STEPS or op.kind == "cast":
            size = size.clamp(max=1)
        is_close = (own - twin).abs() <= CLOSE_ROUNDOFFS * self._roundoff * size
        if is_rounded and op.base in CHOICES:  # Scores that share a large offset are too coarse to choose among.
            is_close &= data.nanmean().abs() <= CLOSE_ROUNDOFFS / 2 * size
        if op.base in COMPARISONS:  # An exact zero has underflowed, or was drawn from too few numbers.
            is_close &= own != 0
        return torch.where(is_close, twin, own, out=torch.empty_like(own))


def _deciding_positions(op: Op, args: Args, kwargs: Kwargs) -> list[int]:
    if op.base in KINKS:
        positions: tuple[int, ...] = (1,)
    elif op.base in COMPARISONS or op.base == "searchsorted":
        positions = (0, 1)
    elif op.base in CHOICES or op.base in STEPS or (op.base == "_to_copy" and _is_integer(kwargs.get("dtype"))):
        positions = (0,)
    else:
        return []
    if op.writes or any(_is_float(arg) and (arg.dtype is torch.float64 or arg.itemsize == 1) for arg in args):
        return []
    operands = ((position, args[position]) for position in positions if position < len(args))
    return [position for position, operand in operands if _is_float(operand) and has_plain_values(operand)]


def _is_float(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_floating_point()


def _is_integer(dtype: torch.dtype | None) -> bool:
    return dtype is not None and not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
