"""Notes the numbers that the checks need beyond ranges: scalar arguments, kinds of non-finite values, divisors."""

from __future__ import annotations

from contextlib import ExitStack, suppress

import torch

from ....model.evidence import Output
from ....model.graph import Node, Stage
from ....runtime.internals.ops import Args, Kwargs, Op
from .base import Collector, Listener

# The position of the divisor. Whether it holds a zero tells a division by zero from an overflow.
_DIVISORS = {"div": 1, "div_": 1, "addcdiv": 2, "addcdiv_": 2, "reciprocal": 0, "pow": 0}


class NumberCollector(Collector):
    def hook(self, stack: ExitStack) -> None:
        self._refused: dict[Node, dict[str, float]] = {}

    def listener(self, op: Op) -> Listener | None:
        if (slot := _DIVISORS.get(op.base)) is None:
            return None

        def count_zeros(at: int, args: Args, kwargs: Kwargs, result: torch.Tensor) -> None:
            divides = op.base != "pow" or (type(args[1]) in (int, float) and args[1] < 0)
            if result.dtype is torch.float16 and divides and isinstance(args[slot], torch.Tensor):
                self.recorder.values.ranges.count_zeros(args[slot], f"e{at}")

        return count_zeros

    def on_raise(self, node: Node, args: Args, kwargs: Kwargs) -> None:
        numbers = [given for given in (*args, *kwargs.values()) if type(given) in (int, float)]
        with suppress(OverflowError):
            self._refused[node] = {"value": float(max(numbers, key=abs))} if numbers else {}

    def finish(self, stage: Stage) -> None:
        evidence, ranges = self.recording.evidence, self.recorder.values.ranges
        evidence.scalars = {node.id: numbers for node, numbers in self.recorder.arguments.scalars()}
        evidence.scalars |= {node.id: numbers for node, numbers in self._refused.items() if node.id and numbers}
        evidence.outputs = [
            Output(name, v.producer, v.numel or 0, v.nonfinite or 0) for name, v in self.recorder.returned if v.producer
        ]
        evidence.whole = {value.producer: moved for value, moved in ranges.moved.items() if value.producer}
        for node in stage.nodes if ranges.specials else ():
            value = next((value for value in node.outputs if value.nonfinite), None)
            if value in ranges.specials and node.kind != "view" and not value.dtype.startswith(("float8", "complex")):
                evidence.specials[node.id] = ranges.specials[value]
        evidence.zero_divisors = {i: count for i, count in ranges.zeros.items() if i in evidence.specials}
