"""Measures how much of an update to a stored half-precision tensor arrives, by repeating a sample in float32."""

from __future__ import annotations

import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

from ....model.evidence import LostUpdate
from ....model.graph import Stage
from ....runtime.internals.compat import HALF_DTYPES
from ....runtime.internals.dispatcher import unobserved
from ....runtime.internals.ops import Args, Kwargs, Op
from ....runtime.stats.ranges import has_plain_values
from ....runtime.stats.sample import spread_sample
from .base import Collector, Listener

# Each element of the result depends only on the elements in its place, so a sample of the operands is enough.
_ELEMENTWISE = frozenset("add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_ copy_".split())
_FUSED = frozenset("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_".split())
_MOST_TENSORS = 20_000
_LEAST_ARRIVED = 0.5
_MANY_ROWS, _BUSY_ROWS = 1024, 32


@dataclass(slots=True)
class _SampledWrite:
    """`args` and `kwargs` hold samples in the place of tensors. `after` has those of the targets once it has run.

    `rows`: for each target, the rows that are sampled, if not all.
    """

    op: Op
    args: Args
    kwargs: Kwargs
    rows: list[torch.Tensor | None]
    after: list[torch.Tensor] | None = None


class UpdateCollector(Collector):
    def hook(self, stack: ExitStack) -> None:
        self._writes: dict[int, _SampledWrite] = {}
        self._sampled = 0

    def before_write(self, at: int, op: Op, args: Args, kwargs: Kwargs) -> None:
        if not _is_update(op) or self._sampled > _MOST_TENSORS or self.run.program.settings.fake:
            return
        targets, is_fresh = _listed(args[0]), self.recorder.values.is_fresh
        if not any(tensor.dtype in HALF_DTYPES and not is_fresh(tensor) for tensor in targets):
            return
        operands = [x for arg in (*args, *kwargs.values()) for x in _listed(arg) if isinstance(x, torch.Tensor)]
        if not all(map(has_plain_values, operands)) or any(tensor.is_complex() for tensor in operands):
            return

        def sampled(arg: Any) -> Any:
            if isinstance(arg, torch.Tensor) and isinstance(args[0], torch.Tensor):
                return _sample_beside(arg, args[0], rows[0])
            if isinstance(arg, (list, tuple)) and arg and isinstance(arg[0], torch.Tensor):
                return list(map(_sample_beside, arg, targets, rows))
            return arg.clone() if isinstance(arg, torch.Tensor) else arg

        with unobserved(), suppress(RuntimeError):  # Then the op refuses these shapes too.
            steps = _listed(args[1]) if len(args) > 1 and op.base != "copy_" else []
            rows = [_busiest_rows(target, step) for target, step in zip_longest(targets, steps[: len(targets)])]
            self._writes[at] = _SampledWrite(
                op, tuple(map(sampled, args)), {k: sampled(v) for k, v in kwargs.items()}, rows
            )
            self._sampled += len(targets)

    def listener(self, op: Op) -> Listener | None:
        def sample_again(at: int, args: Args, kwargs: Kwargs, result: Any) -> None:
            if write := self._writes.get(at):
                with unobserved():
                    write.after = list(map(_sample_beside, _listed(args[0]), _listed(args[0]), write.rows))

        return sample_again if _is_update(op) else None

    def finish(self, stage: Stage) -> None:
        evidence = self.recording.evidence
        if not (evidence.device_lost or self.run.program.settings.fake):
            with unobserved(), torch.no_grad():
                evidence.lost_updates = [lost for at, write in self._writes.items() for lost in _lost(f"e{at}", write)]
        self._writes.clear()


def _is_update(op: Op) -> bool:
    return op.base.removeprefix("_foreach_") in _ELEMENTWISE or op.base in _FUSED


def _listed(arg: Any) -> list[Any]:
    return list(arg) if isinstance(arg, (list, tuple)) else [arg]


def _busiest_rows(target: torch.Tensor, step: Any) -> torch.Tensor | None:
    """A step moves only a few rows of an embedding, which a sample of the whole table would miss."""
    is_table = target.dim() == 2 and len(target) >= _MANY_ROWS and len(target) > 8 * target.shape[1] > 0
    if not is_table or not isinstance(step, torch.Tensor) or step.shape != target.shape:
        return None
    return torch.linalg.vector_norm(step.detach(), math.inf, dim=1).topk(_BUSY_ROWS).indices


def _sample_beside(operand: torch.Tensor, target: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor:
    if operand.dim() == 0:
        return operand.detach().clone()
    whole = operand.detach().expand(target.shape)
    return spread_sample(whole if rows is None else whole[rows])


def _in_float32(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return arg.to("cpu", torch.float32 if arg.dtype in HALF_DTYPES else arg.dtype, copy=True)
    return list(map(_in_float32, arg)) if isinstance(arg, list) else arg


def _lost(node_id: str, write: _SampledWrite) -> list[LostUpdate]:
    if write.after is None:
        return []
    args, found = tuple(map(_in_float32, write.args)), []
    write.op.run(*args, **{name: _in_float32(arg) for name, arg in write.kwargs.items()})
    for index, samples in enumerate(zip(_listed(write.args[0]), write.after, _listed(args[0]), strict=True)):
        before, after, exact = (sample.cpu().double().reshape(-1) for sample in samples)
        wanted, got = exact - before, after - before
        if samples[0].dtype in HALF_DTYPES and (moves := wanted != 0).any():
            # Rounding to the nearest number, or a random one, is right on average unless the steps are too small.
            arrived = float(got @ wanted / (wanted @ wanted))
            if arrived < _LEAST_ARRIVED:
                sizes = (float(numbers[moves].abs().median()) for numbers in (wanted, before))
                found.append(LostUpdate(node_id, index, float((got[moves] == 0).double().mean()), *sizes))
    return found
