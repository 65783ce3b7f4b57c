"""The calls of a guard, as steps for the monitor."""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..model.recording import Settings
from ..runtime.emulation import emulated_devices
from ..runtime.internals import ranks
from ..runtime.internals.autograd import after_backward, keeps_graph, running_node
from ..runtime.internals.compiler import uncompiled
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.modules import is_initialised, takes_step_hooks
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.internals.structures import map_tensors
from ..runtime.internals.tensors import version_of
from ..runtime.program import request
from ..runtime.program.global_state import GlobalState
from ..runtime.program.names import Names
from ..runtime.program.program import ONE_AT_A_TIME, Program
from ..runtime.program.run import leaves_of, nodes_behind
from ..runtime.program.snapshot import SnapshotProgram
from .finite_checks import GradientChecks, is_loss_scale, number_in
from .monitor import Monitor
from .observation import is_in_cuda_graph
from .optimizers import weights_of
from .rewind import Carried, Rewind
from .settings import settings_for
from .step import Replayed, TrainingStep


class CalledStep(TrainingStep):
    """One call of the watched code. `seed` is the gradient that backward has given its loss, with any scale in it."""

    def __init__(self, number: int, fn: Any, inputs: tuple[Args, Kwargs], device: str, rewind: Rewind) -> None:
        self.number, self.rewind, self.seed = number, rewind, 1.0
        self.has_loss = True
        self._fn, self._rules = fn, next(iter(emulated_devices), None)  # As under `ampexplore run --rules`.
        self._dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        with torch.autocast(device, enabled=False) if self._dtype else nullcontext():  # A replay opens its own region.
            self._global_state = GlobalState(device)
        with unobserved():
            self._inputs = _copied(inputs)
        rewind.meet_generators((*inputs[0], *inputs[1].values()))

    def program(self, without_scale: float = 1.0, with_update: bool = False) -> Program:
        trains = self.has_loss and not self.obstacle()
        with self.rewind.restored():
            plain = request.prepare(
                self._fn,
                *self._inputs,
                dtype=self._dtype,
                mode="train" if trains else "no_grad",
                rules=self._rules,
                loss=loss_in if trains else None,
                loss_scale=self.seed / without_scale,
                autocast=self._dtype is not None,
            )
        return SnapshotProgram(**vars(replace(plain, global_state=self._global_state)), snapshot=self.rewind)

    def losses_in(self, run: Replayed) -> list[torch.Tensor]:
        return [loss_in(run.output)] if self.has_loss else []


class GuardSteps:
    """Tells a monitor the facts of each call of `fn`. `count` is of the steps, and `latest` the last of them."""

    def __init__(self, fn: Any, monitor: Monitor[Any], optimizer: Any, scaler: Any, inference: bool) -> None:
        self.fn, self._plain = fn, request.plain_callable(fn)
        self.count = self.calls_without_gradients = 0
        self.latest: CalledStep | None = None
        self._monitor, self._optimizer, self._scaler, self._inference = monitor, optimizer, scaler, inference
        self._device = ""
        self._carried = Carried()
        self._unnamed: list[nn.Module] | None = None  # Those that the code reaches through a dict or another object.
        self._leaves: list[torch.Tensor] = []
        self._first_marks: set[tuple[int, ...]] = set()
        inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap theirs.
        if takes_step_hooks(inner):
            before, after = (_weakly(method) for method in (self._before_update, self._after_update))
            for handle in (inner.register_step_pre_hook(before), inner.register_step_post_hook(after)):
                weakref.finalize(self, handle.remove)

    @uncompiled
    def before(self, args: Args, kwargs: Kwargs) -> CalledStep | None:
        self._monitor.settle()
        self.calls_without_gradients += not torch.is_grad_enabled()
        if self._monitor.is_done or not (self._inference or torch.is_grad_enabled()):
            return None
        self.count += 1
        if ONE_AT_A_TIME.locked() or is_in_cuda_graph():
            return None
        self._monitor.forget_excused()
        step = self.latest = self._new_step(args, kwargs)
        self._monitor.observe_forward(step, self.count, self._settings)
        return step

    @uncompiled
    def end_forward(self) -> None:
        """Whether or not the call has raised."""
        self._monitor.end_observation()

    @uncompiled
    def after(self, step: CalledStep, output: Any) -> None:
        monitor = self._monitor
        if self._inference:
            monitor.check_output(step, output)
        else:
            loss = loss_in(output)
            if self._unnamed is None:
                self._learn_from_first(step, loss)
            monitor.check_loss(step, [loss], may_wait=True)
            if loss.requires_grad:
                self._listen_to_backward(step, loss)
        monitor.check_hidden()
        self._keep_if_suspect(step)
        monitor.settle()

    def _new_step(self, args: Args, kwargs: Kwargs) -> CalledStep:
        names = Names(self._plain, args, kwargs)
        self._device = self._device or request.device_of(names, fake=False)
        self._carried.next_step()
        rewind = Rewind(lasts=False, carried=self._carried)
        with unobserved():
            for root in (*names.modules(), *(self._unnamed or ())):
                rewind.meet_module(root)
            if not isinstance(self._plain, nn.Module):
                rewind.meet_code(self._plain)
        step = CalledStep(self.count - 1, self.fn, (args, kwargs), self._device, rewind)
        step.has_loss = not self._inference
        if self._unnamed is None and step.has_loss:
            self._first_marks = self._gradient_marks(step)
        return step

    def _settings(self) -> Settings:
        return settings_for(next(iter(emulated_devices), self._device))

    def _learn_from_first(self, step: CalledStep, loss: torch.Tensor) -> None:
        if not step.obstacle() and not self._gradient_marks(step) <= self._first_marks:
            raise TypeError(
                "The watched code calls backward itself, so it would spoil the weights before ax.watch could "
                "keep them. Watch only the part that computes the loss."
            )
        self._leaves = [leaf for leaf in leaves_of([], nodes_behind([loss])) if isinstance(leaf, nn.Parameter)]
        unknown = [] if step.obstacle() else [leaf for leaf in self._leaves if not step.rewind.knows(leaf)]
        self._unnamed = _owners_of(unknown)
        for root in self._unnamed:
            step.rewind.meet_module(root)

    def _weights(self, step: CalledStep) -> list[torch.Tensor]:
        trained = weights_of(self._optimizer) if self._optimizer is not None else ()
        found = [*step.rewind.weights(), *trained, *self._leaves]
        return list({id(weight): weight for weight in found if not nn.parameter.is_lazy(weight)}.values())

    def _gradient_marks(self, step: CalledStep) -> set[tuple[int, ...]]:
        gradients = ((weight, weight.grad) for weight in self._weights(step))
        return {(id(weight), id(grad), version_of(grad)) for weight, grad in gradients if grad is not None}

    def _listen_to_backward(self, step: CalledStep, loss: torch.Tensor) -> None:
        def on_gradient(seed: torch.Tensor) -> None:
            if self._monitor.fault is None:
                gradients = self._monitor.gradients()
                gradients.listen(_nodes_from_here())
                # Twice, to come after the callbacks of DDP and FSDP.
                after_backward(lambda: after_backward(lambda: self._after_backward(step, gradients, seed)))
            if not keeps_graph():
                after_backward(handle.remove)  # A loop that keeps its losses must not keep every batch with them.

        handle = loss.register_hook(on_gradient)

    def _after_backward(self, step: CalledStep, gradients: GradientChecks, seed: torch.Tensor) -> None:
        gradients.close(() if ranks.has_peers() else self._weights(step))

        def scale() -> float:
            size = abs(number_in(seed))
            step.seed = size if 0 < size < math.inf else 1.0
            if self._scaler is not None:
                return float(self._scaler.get_scale())
            return step.seed if is_loss_scale(step.seed) and step.obstacle() else 1.0  # As an engine's own scale.

        self._monitor.check_gradients(step, gradients, scale)
        self._keep_if_suspect(step)

    def _keep_if_suspect(self, step: CalledStep) -> None:
        """The capture must outlive the step, and nothing may tell us of the update before it comes."""
        if self._monitor.holds(step) and step.can_run_forward():
            step.rewind.make_last(self._weights(step))

    def _before_update(self, optimizer: Any) -> None:
        self._monitor.settle()

    def _after_update(self, optimizer: Any) -> None:
        if self.latest and not (ONE_AT_A_TIME.locked() or self._monitor.suspects or is_in_cuda_graph()):
            self._monitor.check_update(self.latest, optimizer, self._settings())
            self._monitor.settle()


def loss_in(output: Any) -> torch.Tensor:
    """The output itself, its `loss` entry, or its first scalar, preferring those that need a gradient."""
    entry = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, (tuple, list)) else ()
    for candidate in (output, entry, *sorted(parts, key=lambda part: not getattr(part, "requires_grad", False))):
        if isinstance(candidate, torch.Tensor) and candidate.is_floating_point() and candidate.numel() == 1:
            return candidate
    got = f"a tensor of shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else type(output).__name__
    raise TypeError(
        f"ax.watch found no scalar loss in what the code returned ({got}). Watch a function that computes it, "
        "as in ax.watch(lambda x, y: criterion(model(x), y))."
    )


def _nodes_from_here() -> list[Any]:
    """Within a tensor's hook, the autograd nodes that lead to it. To hold the tensor would make a cycle."""
    node = running_node()
    return nodes_behind([torch.autograd.graph.GradientEdge(node, 0)]) if node else []


def _owners_of(parameters: list[torch.Tensor]) -> list[nn.Module]:
    """The modules that hold any of these parameters, at any depth. It searches the whole heap."""
    wanted = set(map(id, parameters))
    modules = (thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)) if wanted else ()
    return [m for m in modules if is_initialised(m) and not wanted.isdisjoint(map(id, m.parameters()))]


def _weakly(method: Callable[[Any], None]) -> Callable[..., None]:
    """An optimizer's hook that does not keep the guard alive."""
    reference = weakref.WeakMethod(method)

    @uncompiled
    def hook(optimizer: Any, *_: Any) -> None:
        if alive := reference():
            alive(optimizer)

    return hook


def _copied(inputs: Any) -> Any:
    """A loader may fill the same tensors with the next batch."""
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter):
            return tensor
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return map_tensors(copy, inputs, objects=0)
