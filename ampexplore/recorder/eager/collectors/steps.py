"""Remembers the forward op of each autograd node, so that a later run of the same code can look it up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from ....model.graph import Node, Stage
from ..calls import Steps
from .base import Collector


def outline(steps: Iterable[Any]) -> tuple[str, ...]:
    """What identifies an autograd graph from one run to the next."""
    return tuple(step.name() for step in steps)


class StepCollector(Collector):
    """Fills `program.history.forward_ids`: for each outline, one list of ids for each time that the engine ran it."""

    def hook(self, stack: ExitStack) -> None:
        self._runs: dict[tuple[str, ...], list[list[Node | None]]] = defaultdict(list)

    def on_backward(self, steps: Steps) -> None:
        self._runs[outline(steps)].append([step.forward for step in steps.values()])

    def finish(self, stage: Stage) -> None:
        self.run.program.history.forward_ids = {
            names: [[node.id if node else None for node in nodes] for nodes in runs]
            for names, runs in self._runs.items()
        }
