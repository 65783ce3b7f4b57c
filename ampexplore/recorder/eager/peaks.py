"""The true size of each float16 overflow, from one more run that repeats those ops in float32."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ...model.graph import Node
from ...model.recording import Recording
from ...model.sequences import Occurrences
from ...runtime.internals.ops import Args, Kwargs, Op, tensors_among
from ...runtime.internals.structures import map_tensors
from ...runtime.program.program import Program
from ...runtime.stats.ranges import has_plain_values
from .collectors.base import Collector, Listener
from .repetition import record_again

_MOST_PEAKS = 200


def measure_peaks(program: Program, recording: Recording) -> dict[str, float]:
    """By the id of each op that made float16 inf or NaN of finite operands, its greatest magnitude in float32."""
    runs: Occurrences[str] = Occurrences()
    targets: dict[tuple[str, int], Node] = {}
    for node in recording.stages["eager"].nodes:
        number = runs.number(node.op)
        if len(targets) < _MOST_PEAKS and _is_origin(node):
            targets[node.op, number] = node
    peaks: dict[str, float] = {}
    if targets:
        record_again(program, recording, partial(_PeakCollector, targets, peaks))
    return peaks


def _is_origin(node: Node) -> bool:
    result = next((value for value in node.outputs if value.nonfinite), None)
    is_aten = node.kind == "op" and node.op.startswith("aten.")
    return is_aten and result is not None and result.dtype == "float16" and not any(v.nonfinite for v in node.inputs)


class _PeakCollector(Collector):
    """`targets` are the nodes of the capture, by their op and by which of its runs they are."""

    def __init__(self, targets: dict[tuple[str, int], Node], peaks: dict[str, float], *args: Any) -> None:
        super().__init__(*args)
        self._targets, self._peaks = targets, peaks
        self._runs: Occurrences[str] = Occurrences()

    def listener(self, op: Op) -> Listener | None:
        is_repeatable = not (
            op.writes or op.quiet_writes or op.random or torch.Tag.nondeterministic_seeded in op.overload.tags
        )
        return (
            partial(self._repeat, op) if is_repeatable and any(name == op.name for name, _ in self._targets) else None
        )

    def _repeat(self, op: Op, at: int, args: Args, kwargs: Kwargs, result: Any) -> None:
        node = self._targets.get((op.name, self._runs.number(op.name)))
        if node is None:
            return
        index, value = next((index, value) for index, value in enumerate(node.outputs) if value.nonfinite)
        tensor = tensors_among([result])[index]
        if not has_plain_values(tensor) or (~tensor.isfinite()).sum() != value.nonfinite:
            return  # Noise has moved this overflow.
        with suppress(RuntimeError, NotImplementedError):
            wide_args, wide_kwargs = map_tensors(lambda t: t.float() if t.dtype is torch.float16 else t, (args, kwargs))
            if wide_kwargs.get("dtype") is torch.float16:
                wide_kwargs = {**wide_kwargs, "dtype": torch.float32}
            peak = float(tensors_among([op.overload(*wide_args, **wide_kwargs)])[index].abs().amax())
            if math.isfinite(peak):
                self._peaks[node.id] = peak
