"""Counts the rows in which `topk` or `argmax` must choose between numbers that half precision has made equal."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from ....model.dtypes import name_of, spacing
from ....model.evidence import Ties
from ....model.graph import Stage
from ....model.op_names import RANKINGS
from ....runtime.internals.compat import HALF_DTYPES
from ....runtime.internals.dispatcher import unobserved
from ....runtime.internals.ops import Args, Kwargs, Op, schema_of
from ....runtime.stats.ranges import has_plain_values
from .base import Collector, Listener

_MOST_CALLS, _MOST_ROWS, _MOST_ELEMENTS = 64, 256, 2**18


class ChoiceCollector(Collector):
    def hook(self, stack: ExitStack) -> None:
        self._rows: dict[int, tuple[torch.Tensor, int]] = {}  # Some rows, with the best scores greatest; and k.

    def listener(self, op: Op) -> Listener | None:
        if op.base not in RANKINGS:
            return None
        slots = schema_of(op.overload).arguments

        def keep_rows(at: int, args: Args, kwargs: Kwargs, result: Any) -> None:
            given = {slot.name: slot.default_value for slot in slots} | kwargs
            given |= dict(zip((slot.name for slot in slots), args, strict=False))
            scores, dim, k = args[0], given.get("dim"), given.get("k", 1)
            if scores.dtype not in HALF_DTYPES or dim is None or len(self._rows) >= _MOST_CALLS:
                return
            if has_plain_values(scores) and not self.run.program.settings.fake and scores.numel() and scores.dim():
                with unobserved():
                    rows = scores.detach().movedim(dim, -1).reshape(-1, scores.shape[dim])
                    most = max(1, min(_MOST_ROWS, _MOST_ELEMENTS // rows.shape[1]))
                    rows = rows[:: -(-len(rows) // most)]
                    takes_least = "min" in op.base or not given.get("largest", given.get("descending", True))
                    self._rows[at] = rows.neg() if takes_least else rows.clone(), k

        return keep_rows

    def finish(self, stage: Stage) -> None:
        evidence = self.recording.evidence
        with unobserved():
            for at, (rows, k) in self._rows.items() if not evidence.device_lost else ():
                if 0 < k < rows.shape[1] and (ties := _ties(rows.cpu(), k)):
                    evidence.ties[f"e{at}"] = ties
        self._rows.clear()


def _ties(rows: torch.Tensor, k: int) -> Ties | None:
    """Zeros and masks are equal in any precision."""
    scores = rows.float()
    last, next_best = scores.topk(k + 1).values[:, -2:].unbind(1)
    tied = (last == next_best) & (last != 0) & (last.abs() < torch.finfo(rows.dtype).max / 8)
    if not tied.any():
        return None
    scores = scores[tied].where(scores[tied].isfinite(), torch.nan)
    spread = (scores - scores.nanmedian(1, keepdim=True).values).abs().nanmedian(1).values.median() * 1.5
    size = float(last[tied].abs().median())
    return Ties(int(tied.sum()), len(rows), spacing(size, name_of(rows.dtype)), float(spread))
