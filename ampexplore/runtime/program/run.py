"""One pass through the user's code: forward, the loss, and backward."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ...model.graph import Phase
from ..autocast.kernels import AutocastKernels
from ..internals.autograd import AccumulateGrad, next_sequence_number, sequence_number
from ..internals.compiler import uncompiled
from ..internals.hook_points import hook
from ..internals.modes import torch_function_off
from ..internals.structures import map_tensors
from . import loss as losses
from .interrupts import CleanUp
from .program import Program
from .undo import Undo


class Observer(Protocol):
    def is_active_here(self) -> bool: ...

    def watching(self) -> AbstractContextManager[Any]:
        """Entered around each piece of the user's code, and around backward."""

    def in_backward(self, nodes: list[Any], seeds: Any, keeps_graph: bool) -> AbstractContextManager[Any]:
        """Entered around each run of the autograd engine, with the nodes that it may execute and its gradients."""


@dataclass(slots=True)
class Outcome:
    output: Any = None
    exception: Exception | None = None
    phase: Phase = "forward"
    notes: list[str] = field(default_factory=list)
    backward_ran: bool = False
    made_up_loss: bool = False


class Run:
    """Made with what `Program.isolated` gives. `undo` is its journal."""

    def __init__(self, program: Program, undo: Undo, kernels: AutocastKernels) -> None:
        self.program, self.undo, self.kernels = program, undo, kernels
        self.outcome = Outcome()
        self._first_sequence_nr = next_sequence_number()
        self._spent: set[int] = set()  # Autograd nodes whose saved tensors the code's own `grad` has freed.

    def step(self, fn: Callable[..., Any], mode: str, observer: Observer) -> Outcome:
        """Run `fn`, which is the program or a compiled form of it. What it raises is part of the outcome."""
        settings, outcome = self.program.settings, self.outcome
        with CleanUp() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            args, kwargs = self._cut_from_history(self.program.arguments())
            stack.enter_context(torch.inference_mode(mode == "inference"))
            stack.enter_context(torch.set_grad_enabled(mode == "train"))
            self.watch_engine(stack, observer)
            region = stack.enter_context(ExitStack())
            if settings.autocast:
                region.enter_context(torch.autocast(settings.device, getattr(torch, settings.dtype)))
            outcome.output = self.attempt(observer, fn, *args, **kwargs)
            start = self._start(observer) if mode == "train" else None
            if not settings.backward_in_autocast:
                region.close()
            if start:
                self._backward(start, observer)
        outcome.output = map_tensors(self._detached, outcome.output, must_copy=self.undo.has_kept)
        return outcome

    def attempt(self, observer: Observer, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The user's frames lie above this one."""
        try:
            with observer.watching():
                try:
                    return fn(*args, **kwargs)
                except Exception as error:  # Caught here, since `contextlib` cannot pass on a frozen exception.
                    self.outcome.exception = error
        except Exception as error:
            self.outcome.exception = error
        return None

    def _start(self, observer: Observer) -> losses.Start | None:
        outcome, program = self.outcome, self.program
        if outcome.exception or outcome.backward_ran:
            return None
        scale = program.settings.loss_scale
        if not program.loss:
            start = losses.start_from_output(outcome.output, scale)
        elif not losses.needs_grad(outcome.output):
            start = losses.Start()
        else:
            loss = self.attempt(observer, program.loss, outcome.output)
            if outcome.exception:
                return None
            start = losses.start_from_loss(loss, scale)
        if start.made_up:
            outcome.made_up_loss = True
            outcome.notes.append(
                "The loss is made up: a mean of the outputs under fixed pseudo-random weights. "
                "Gradient dtypes are real, their ranges are not. Pass loss= to use your own."
            )
        if not start.roots:
            outcome.notes.append("Nothing needs a gradient, so only forward ran.")
        return start if start.roots else None

    def _backward(self, start: losses.Start, observer: Observer) -> None:
        nodes = nodes_behind(start.roots)
        if any(sequence_number(node) in self._spent for node in nodes):
            self.outcome.notes[:] = ["The code takes its own gradients and frees its graph, so no backward was added."]
            return
        for leaf in leaves_of(start.roots, nodes):
            self.undo.keep(leaf)
            leaf.grad = None  # What an earlier step left there is no part of this one.
        # A tensor made before the capture has a graph that the user may still need.
        shares_graph = any(sequence_number(node) < self._first_sequence_nr for node in nodes)
        del nodes
        self.outcome.phase = "backward"
        self.attempt(observer, torch.autograd.backward, start.roots, start.seeds, retain_graph=shares_graph)

    def watch_engine(self, stack: ExitStack, observer: Observer) -> None:
        @hook(stack, "torch.autograd._engine_run_backward")
        @uncompiled
        def run_backward(run_engine: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
            if not observer.is_active_here():  # Another thread's training, or AOTAutograd's tracing.
                return run_engine(roots, *args, **kwargs)
            with torch_function_off():
                nodes = nodes_behind(roots)
                if kwargs.get("accumulate_grad"):
                    self.outcome.backward_ran = True
                    for leaf in leaves_of(roots, nodes):
                        self.undo.keep(leaf)
                elif not args[1]:
                    inner = (node for node in nodes if not isinstance(node, AccumulateGrad))
                    self._spent.update(sequence_number(node) for node in inner)
            before, self.outcome.phase = self.outcome.phase, "backward"
            with observer.in_backward(nodes, args[0], keeps_graph=bool(args[2])):
                result = run_engine(roots, *args, **kwargs)
            self.outcome.phase = before
            return result

    def _cut_from_history(self, inputs: Any) -> Any:
        """Backward must not run into the graph that made an input. Its copy is no leaf either."""
        copies: dict[int, torch.Tensor] = {}

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.grad_fn is None:
                return tensor
            if id(tensor) not in copies:
                copies[id(tensor)] = _Cut.apply(tensor.detach().requires_grad_())
                self.program.names.stands_in_for(copies[id(tensor)], tensor)
            return copies[id(tensor)]

        return map_tensors(cut, inputs)

    def _detached(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.undo.will_restore(tensor):
            return tensor.detach().clone()
        return tensor.detach() if tensor.requires_grad else tensor


class _Cut(torch.autograd.Function):
    """The same memory and strides, with a history that ends here."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        return None


def nodes_behind(roots: Any) -> list[Any]:
    """Every node of the autograd graph that leads to these tensors or gradient edges."""
    first = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    nodes = [node for node in dict.fromkeys(first) if node is not None]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def leaves_of(roots: Any, nodes: list[Any]) -> list[torch.Tensor]:
    """The tensors whose `grad` backward will write."""
    bare = [root for root in roots if isinstance(root, torch.Tensor) and root.is_leaf]
    return bare + [node.variable for node in nodes if isinstance(node, AccumulateGrad)]
