"""Collects the gradients that the backward passes of a rerun make."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch

from ..runtime.internals.autograd import AccumulateGrad
from ..runtime.internals.dispatcher import unobserved
from ..runtime.memory import host
from ..runtime.program.program import Program
from ..runtime.program.undo import Undo
from ..runtime.stats.distance import at_least_float32
from .stand_ins import StandIns


@dataclass(slots=True)
class _Leaf:
    """During one backward pass. `accumulated` is what its `grad` is to hold afterwards."""

    tensor: torch.Tensor
    name: str
    accumulated: torch.Tensor | None
    parts: list[torch.Tensor] = field(default_factory=list)


class GradientCollector:
    """`gradients` and `ran_own_backward` are those of a `Rerun`."""

    def __init__(self, program: Program, undo: Undo, stand_ins: StandIns | None) -> None:
        self._program, self._undo, self._stand_ins = program, undo, stand_ins
        self.gradients: dict[str, torch.Tensor] = {}
        self.ran_own_backward = False
        self._leaves: dict[int, _Leaf] | None = None
        self._is_ours = False

    @contextmanager
    def around(self, steps: list[Any], is_ours: bool) -> Iterator[None]:
        """Around a run of the engine. `is_ours`: we have added this backward, so no code will read its gradients."""
        with ExitStack() as stack:
            if self._leaves is None:  # Reentrant checkpoints start the engine again.
                self._leaves, self._is_ours = {}, is_ours
                stack.callback(self._finish)
            with unobserved():
                for step in steps:
                    if isinstance(step, AccumulateGrad) and (leaf := self._met(step.variable)):
                        self._take_early(stack, step, leaf)
            yield

    def _met(self, tensor: torch.Tensor) -> _Leaf | None:
        """What earlier steps left in `grad` is no part of this one's gradients."""
        assert self._leaves is not None
        if id(tensor) not in self._leaves:
            name = self._program.names.of(self._stand_ins.original(tensor) if self._stand_ins else tensor)[0]
            if not name:
                return None
            if self._stand_ins and not self._is_ours:
                self._stand_ins.bring_earlier_gradient(tensor)
            self._undo.keep(tensor)
            self._leaves[id(tensor)] = _Leaf(tensor, name, tensor.grad)
            tensor.grad = None
        return self._leaves[id(tensor)]

    def _take_early(self, stack: ExitStack, step: Any, leaf: _Leaf) -> None:
        """On a full card, a gradient that need not stay there leaves as soon as it has been made."""
        would_stay = not (self._is_ours or self._is_anchor(leaf)) and leaf.accumulated is None
        if self._program.room.stores_on_host and not would_stay:
            stack.callback(step.register_hook(partial(self._on_accumulated, leaf)).remove)

    def _on_accumulated(self, leaf: _Leaf, *_: Any) -> None:
        with unobserved():
            self._take(leaf)

    def _take(self, leaf: _Leaf) -> None:
        if (gradient := leaf.tensor.grad) is None:
            return
        leaf.tensor.grad = None
        if not (self._is_ours or self._is_anchor(leaf)):
            leaf.accumulated = gradient if leaf.accumulated is None else leaf.accumulated + gradient
        if self._program.room.stores_on_host and not gradient.is_cpu:
            leaf.parts.append(host.stored(gradient.detach()))
        else:  # The code may go on to clip or zero it.
            leaf.parts.append(gradient.detach() if self._is_ours else gradient.detach().clone())

    def _finish(self) -> None:
        leaves, self._leaves = list((self._leaves or {}).values()), None
        with unobserved():
            for leaf in leaves:
                self._take(leaf)
                leaf.tensor.grad = leaf.accumulated
            host.wait_for_copies()
            for leaf in leaves:
                if leaf.parts:  # They are summed in their own dtype, as autograd would have.
                    self._add(leaf, reduce(torch.add, leaf.parts))
                    leaf.parts.clear()

    def _add(self, leaf: _Leaf, part: torch.Tensor) -> None:
        scale = self._program.settings.loss_scale if self._is_ours else 1
        self.ran_own_backward |= not self._is_ours
        if self._stand_ins and self._is_anchor(leaf) and not self._is_ours:
            self._stand_ins.hold_gradient(leaf.tensor, part)
        total = part if part.is_complex() else at_least_float32(part)
        if scale != 1:
            total = total.div_(scale)
        if leaf.name in self.gradients:
            total = self.gradients[leaf.name] + total.to(self.gradients[leaf.name].device)
        if self._program.room.stores_on_host and total is not part:
            host.counted(total)
        self.gradients[leaf.name] = total

    def _is_anchor(self, leaf: _Leaf) -> bool:
        return self._stand_ins is not None and self._stand_ins.holds_gradient_of(leaf.tensor)
