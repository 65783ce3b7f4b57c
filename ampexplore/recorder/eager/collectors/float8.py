"""Counts what each cast to float8 cuts off and flushes to zero."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from ....model.graph import Stage, position_of
from ....runtime.internals.compat import FLOAT8_DTYPES
from ....runtime.internals.dispatcher import unobserved
from ....runtime.internals.ops import Args, Kwargs, Op
from ....runtime.stats.ranges import has_plain_values
from .base import Collector, Listener


class Float8Collector(Collector):
    def hook(self, stack: ExitStack) -> None:
        self._counts: dict[int, torch.Tensor] = {}

    def listener(self, op: Op) -> Listener | None:
        def count(at: int, args: Args, kwargs: Kwargs, result: Any) -> None:
            source = args[op.base == "copy_"]
            if result.dtype not in FLOAT8_DTYPES or source.dtype is result.dtype or self.run.program.settings.fake:
                return
            if source.is_floating_point() and source.shape == result.shape and has_plain_values(source):
                with unobserved():
                    sizes, limit = source.detach().float().abs().nan_to_num(0, 0), torch.finfo(result.dtype).max
                    flushed = (result.detach().float() == 0) & (sizes != 0)
                    lost = (sizes - limit).clamp(min=0).where(~flushed, sizes)
                    parts = (sizes > limit).sum(), (sizes == limit).sum(), flushed.sum(), lost.norm() / sizes.norm()
                    self._counts[at] = torch.stack([part.float() for part in parts])

        return count if op.base in ("_to_copy", "copy_") else None

    def finish(self, stage: Stage) -> None:
        evidence = self.recording.evidence
        with unobserved():
            for at, counts in self._counts.items() if not evidence.device_lost else ():
                beyond, at_limit, flushed, lost = counts.nan_to_num(0).tolist()
                node = stage.nodes[at]
                maker = stage.nodes[position_of(node.inputs[-1].producer)] if node.inputs[-1].producer else None
                # Code clamps before it casts, and then only the clamp's operand tells that anything was cut off.
                peak = (maker.inputs[0].max_abs or 0) if maker and maker.short_op.startswith("clamp") else 0
                was_cut = peak > 1.01 * (node.inputs[-1].max_abs or 0)
                node.outputs[0].saturated, node.outputs[0].flushed = int(beyond + at_limit * was_cut), int(flushed)
                evidence.float8_losses[node.id] = lost
        self._counts.clear()
