"""Goes on training from a recorded step, to see whether a fix lasts. The user's optimizer is left alone."""

from __future__ import annotations

import copy
import gc
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from ..rerun.loss_scale import with_scale
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.structures import all_tensors, map_tensors
from ..runtime.program.program import Program
from .inputs import Inputs, jittered

STEPS = 24


class FurtherSteps:
    """The step again and again, each time on a jittered batch and after an update by a copy of the optimizer.

    The loop's own next batches are of no use: the script has stopped, or goes on from the fault.
    After a run, `held` is the number of updates after which the loss and the gradients were finite.
    """

    def __init__(self, program: Program, optimizers: list[Optimizer]) -> None:
        self._optimizers, self.held = optimizers, 0
        self._one_step = Inputs(with_scale(program, 1.0)).under(lambda tensor: jittered(self.held)(tensor))
        self.program = replace(self._one_step, fn=self._train)

    def _train(self) -> None:
        with unobserved():
            optimizers = [_copied(optimizer) for optimizer in self._optimizers]
            had_gradients = any(weight.grad is not None for weight in _weights(optimizers))
        self._one_step.fn()
        while self.held < STEPS:
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=not had_gradients)  # As the recorded step found them.
            losses = [tensor for _, tensor in all_tensors(self._one_step.fn(), "") if tensor.numel() == 1]
            gradients = [weight.grad for weight in _weights(optimizers) if weight.grad is not None]
            with unobserved():
                if not torch.stack([tensor.isfinite().all() for tensor in (*losses, *gradients)]).all():
                    return
            self.held += 1


def optimizers_of(program: Program) -> list[Optimizer]:
    """Those that train the step's weights. Empty unless all are torch's own, since only those can be copied safely."""
    weights = {id(weight) for module in program.names.modules() for weight in module.parameters()}
    living = (thing for thing in gc.get_objects() if issubclass(type(thing), Optimizer))
    # A wrapper, such as a library puts around an optimizer, has no groups of its own.
    found = [one for one in living if "param_groups" in vars(one) and weights.intersection(map(id, _weights([one])))]
    trained = _weights(found)
    is_plain = all(type(one).__module__.startswith("torch.optim.") for one in found)
    is_plain &= all(type(weight) is torch.nn.Parameter for weight in trained)
    return found if is_plain and len(set(map(id, trained))) == len(trained) else []


def _weights(optimizers: list[Optimizer]) -> list[torch.Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def _copied(optimizer: Optimizer) -> Optimizer:
    """It has the same weights, a state of its own, and none of the hooks."""
    state: dict[Any, Any] = defaultdict(dict)
    for weight, own in optimizer.state.items():
        state[weight] = map_tensors(torch.clone, own, must_copy=lambda _: True)
    twin = type(optimizer).__new__(type(optimizer))
    groups = [copy.copy(group) for group in optimizer.param_groups]
    twin.__setstate__({"defaults": dict(optimizer.defaults), "state": state, "param_groups": groups})
    return twin
