"""The calls of a guard from `ax.watch`, as steps for the monitor.

Nothing in torch is patched. The guard sees the forward pass, a hook on its loss hears of backward, and hooks on the
optimizer, if one was given, hear of the update.
"""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..analysis.scale_by_hand import is_loss_scale
from ..model.recording import Settings
from ..runtime.emulation import emulated_devices
from ..runtime.internals import ranks
from ..runtime.internals.autograd import after_backward, keeps_graph, running_node
from ..runtime.internals.compiler import uncompiled
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.modules import is_initialised, takes_step_hooks
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.internals.tensors import version_of
from ..runtime.program import request
from ..runtime.program.names import Names
from ..runtime.program.program import ONE_AT_A_TIME
from ..runtime.program.run import leaves_of, nodes_behind
from .called_step import CalledStep, loss_in
from .carried import Carried
from .finite_checks import GradientChecks, number_in
from .monitor import Monitor
from .observation import is_in_cuda_graph
from .optimizers import weights_of
from .rewind import Rewind
from .settings import settings_for


class GuardSteps:
    """Tells a monitor the facts of each call of `fn`. The guard calls `before`, `fn`, `end_forward` and `after`.

    `count` is of the steps, and `latest` the last of them.
    """

    def __init__(self, fn: Any, monitor: Monitor[Any], optimizer: Any, scaler: Any, inference: bool) -> None:
        self.fn = fn
        self.count = 0
        self.calls_without_gradients = 0
        self.latest: CalledStep | None = None
        self._plain = request.plain_callable(fn)
        self._monitor = monitor
        self._optimizer = optimizer
        self._scaler = scaler
        self._inference = inference
        self._device = ""
        self._carried = Carried()
        # What the first training step shows.
        self._has_learnt = False
        self._leaves: list[torch.Tensor] = []  # The weights that its loss depends on.
        self._unnamed: list[nn.Module] = []  # The modules that the code reaches through a dict or another object.
        self._marks_before: set[tuple[int, ...]] = set()
        self._hook_optimizer(getattr(optimizer, "optimizer", optimizer))  # Accelerate and Lightning wrap theirs.

    # Forward.

    @uncompiled
    def before(self, args: Args, kwargs: Kwargs) -> CalledStep | None:
        """Settle what earlier steps have left, and begin a step. None if this call is not to be watched."""
        self._monitor.settle()
        if not torch.is_grad_enabled():
            self.calls_without_gradients += 1
        is_step = self._inference or torch.is_grad_enabled()
        if self._monitor.is_done or not is_step:
            return None
        self.count += 1
        if _is_being_captured():
            return None
        self._monitor.begin_step()
        step = self.latest = self._new_step(args, kwargs)
        self._monitor.observe_forward(step, self.count, self._settings)
        return step

    @uncompiled
    def end_forward(self) -> None:
        """End any recording. Call it whether or not `fn` has raised."""
        self._monitor.end_observation()

    @uncompiled
    def after(self, step: CalledStep, output: Any) -> None:
        """Check the loss or the output, prepare to hear of backward, and settle."""
        monitor = self._monitor
        if self._inference:
            monitor.check_output(step, output)
        else:
            loss = loss_in(output)
            if not self._has_learnt:
                self._learn_from_first(step, loss)
            monitor.check_loss(step, [loss], may_wait=True)
            if loss.requires_grad:
                self._listen_to_backward(step, loss)
        monitor.promote_pending_suspect()
        self._copy_weights_if_suspect(step)
        monitor.settle()

    def _new_step(self, args: Args, kwargs: Kwargs) -> CalledStep:
        names = Names(self._plain, args, kwargs)
        self._device = self._device or request.device_of(names, fake=False)
        self._carried.next_step()
        rewind = Rewind(lasts=False, carried=self._carried)
        with unobserved():
            for root in (*names.modules(), *self._unnamed):
                rewind.meet_module(root)
            if not isinstance(self._plain, nn.Module):
                rewind.meet_code(self._plain)
        step = CalledStep(self.count - 1, self.fn, args, kwargs, self._device, rewind, has_loss=not self._inference)
        if not self._inference and not self._has_learnt:
            self._marks_before = self._gradient_marks(step)
        return step

    def _settings(self) -> Settings:
        return settings_for(next(iter(emulated_devices), self._device))

    def _learn_from_first(self, step: CalledStep, loss: torch.Tensor) -> None:
        """Refuse code that runs its own backward, and find the modules behind the loss that no name led to."""
        can_replay = not step.obstacle()
        if can_replay and self._gradient_marks(step) - self._marks_before:
            raise TypeError(
                "The watched code calls backward itself, so it would spoil the weights before ax.watch could "
                "keep them. Watch only the part that computes the loss."
            )
        self._leaves = [leaf for leaf in leaves_of([], nodes_behind([loss])) if isinstance(leaf, nn.Parameter)]
        if can_replay:
            self._unnamed = _owners_of([leaf for leaf in self._leaves if not step.rewind.knows(leaf)])
        self._has_learnt = True
        for root in self._unnamed:
            step.rewind.meet_module(root)

    def _weights(self, step: CalledStep) -> list[torch.Tensor]:
        """All that are known: those of the modules, of the optimizer, and behind the first loss."""
        trained = weights_of(self._optimizer) if self._optimizer is not None else ()
        found = [*step.rewind.weights(), *trained, *self._leaves]
        return list({id(weight): weight for weight in found if not nn.parameter.is_lazy(weight)}.values())

    def _gradient_marks(self, step: CalledStep) -> set[tuple[int, ...]]:
        """A mark for each gradient, which changes when that is set or written."""
        gradients = ((weight, weight.grad) for weight in self._weights(step))
        return {(id(weight), id(grad), version_of(grad)) for weight, grad in gradients if grad is not None}

    def _copy_weights_if_suspect(self, step: CalledStep) -> None:
        """The capture must outlive the step, and without an optimizer nothing tells of the update before it comes."""
        if self._monitor.may_replay(step) and step.can_run_forward():
            step.rewind.copy_weights(self._weights(step))

    # Backward.

    def _listen_to_backward(self, step: CalledStep, loss: torch.Tensor) -> None:
        """Have `_after_backward` called at the end of each backward pass that goes through this loss."""

        def on_gradient(seed: torch.Tensor) -> None:
            if self._monitor.fault is None:
                gradients = self._monitor.new_gradient_checks()
                gradients.listen(_nodes_from_here())
                # Twice, to come after the callbacks of DDP and FSDP.
                after_backward(lambda: after_backward(lambda: self._after_backward(step, gradients, seed)))
            if not keeps_graph():
                after_backward(handle.remove)  # A loop that keeps its losses must not keep every batch with them.

        handle = loss.register_hook(on_gradient)

    def _after_backward(self, step: CalledStep, gradients: GradientChecks, seed: torch.Tensor) -> None:
        """Check the gradients. This is still within the engine, so a suspect waits for the update or the next call."""
        gradients.close(() if ranks.has_peers() else self._weights(step))
        self._monitor.check_gradients(step, gradients, lambda: self._loss_scale(step, seed))
        self._copy_weights_if_suspect(step)

    def _loss_scale(self, step: CalledStep, seed: torch.Tensor) -> float:
        """The scale that may excuse an overflow. The step notes its seed here, as reading it waits for the device."""
        size = abs(number_in(seed))
        step.seed = size if 0 < size < math.inf else 1.0
        if self._scaler is not None:
            return float(self._scaler.get_scale())
        is_scale_of_engine = is_loss_scale(step.seed) and step.obstacle()
        return step.seed if is_scale_of_engine else 1.0

    # The update.

    def _hook_optimizer(self, optimizer: Any) -> None:
        """For as long as the guard lives."""
        if takes_step_hooks(optimizer):
            before = optimizer.register_step_pre_hook(_weakly(self._before_update))
            after = optimizer.register_step_post_hook(_weakly(self._after_update))
            weakref.finalize(self, before.remove)
            weakref.finalize(self, after.remove)

    def _before_update(self, optimizer: Any) -> None:
        self._monitor.settle()

    def _after_update(self, optimizer: Any) -> None:
        if self.latest and not self._monitor.suspects and not _is_being_captured():
            self._monitor.check_update(self.latest, optimizer, self._settings())
            self._monitor.settle()


def _is_being_captured() -> bool:
    """Whether the running code is within a capture of ours, a replay included, or within that of a CUDA graph."""
    return ONE_AT_A_TIME.locked() or is_in_cuda_graph()


def _nodes_from_here() -> list[Any]:
    """Within a tensor's hook, the autograd nodes that lead to it. To hold the tensor would make a cycle."""
    node = running_node()
    return nodes_behind([torch.autograd.graph.GradientEdge(node, 0)]) if node else []


def _owners_of(parameters: list[torch.Tensor]) -> list[nn.Module]:
    """The modules that hold any of these parameters, at any depth. It searches the whole heap."""
    if not parameters:
        return []
    wanted = set(map(id, parameters))
    modules = (thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module) and is_initialised(thing))
    return [module for module in modules if not wanted.isdisjoint(map(id, module.parameters()))]


def _weakly(method: Callable[[Any], None]) -> Callable[..., None]:
    """An optimizer's hook that does not keep the guard alive."""
    reference = weakref.WeakMethod(method)

    @uncompiled
    def hook(optimizer: Any, *_: Any) -> None:
        if alive := reference():
            alive(optimizer)

    return hook
