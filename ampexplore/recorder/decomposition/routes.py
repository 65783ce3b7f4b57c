"""Replays a call on fake tensors in every mode, in eager and through AOTAutograd."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx

from ...model.decomposition import NO_COMPILER, Route, Step
from ...model.dtypes import name_of
from ...model.recording import MODES, Settings
from ...runtime import overrides
from ...runtime.autocast.kernels import AutocastKernels
from ...runtime.internals.compiler import aot_function, traces_inference_as_no_grad
from ...runtime.internals.keys import Caller
from ...runtime.internals.modes import dispatch_modes_off, torch_function_off
from ...runtime.internals.ops import Args, HigherOrderOperator, Kwargs, Op, OpOverload, describe
from ...runtime.internals.trees import tree_leaves
from ...runtime.program.dispatch import TransparentDispatchMode
from ...runtime.program.global_state import GlobalState
from ...runtime.program.undo import Undo
from ..eager.specs import Invocation, TensorSpec, blank, dtypes_in, fake_mode, trouble
from .reference import step_of
from .registry import Registry


@dataclass(slots=True)
class ReplayedCall:
    """`composites` are the ops that split on the way, outermost first. `takes` and `returns` are dtypes.

    `rules` are those of `preserve` and `override` that were in force.
    """

    routes: list[Route] = field(default_factory=list)
    composites: dict[str, Op] = field(default_factory=dict)
    takes: tuple[str, ...] | None = None
    returns: tuple[str, ...] = ()
    rules: tuple[overrides.Rule, ...] = ()


@dataclass
class Request:
    """A call, the dtype of the autocast region around it, and the ops that it ran."""

    called: Invocation
    autocast: str | None
    ran: tuple[Op, ...]

    @property
    def writes(self) -> bool:
        return any(op.writes for op in self.ran)

    @cached_property
    def key(self) -> Any:
        """Models make many views that differ in their sizes alone, and tracing each would double the wait."""
        if all(op.kind == "view" for op in self.ran):
            return self.called.func, *(op.name for op in self.ran), *(spec.dtype for spec in self.called.tensors())
        return self.called.key, self.autocast


class Replayer:
    def __init__(self, settings: Settings) -> None:
        # A registry of its own, since the dispatcher holds our autocast kernels while we replay.
        self._settings, self._registry = settings, Registry(settings.device)
        self._kernels, self._fake = AutocastKernels(settings), fake_mode()

    @contextmanager
    def ready(self) -> Iterator[Replayer]:
        with GlobalState(self._settings.device).applied(), dispatch_modes_off(), self._kernels.installed():
            yield self

    def replay(self, request: Request, with_aot: bool) -> ReplayedCall:
        replay = ReplayedCall(takes=tuple(name_of(spec.dtype) for spec in request.called.tensors()))
        replay.rules = tuple(rule for rule in overrides.in_force() if rule.device in (None, self._settings.device))
        for mode in MODES:
            try:
                replay.routes.append(Route("eager", mode, self._eager(request, mode, replay)))
            except Exception as error:
                replay.routes.append(Route("eager", mode, error=trouble(error)))
        for mode in MODES:
            if not with_aot:
                replay.routes.append(Route("aot", mode, error=NO_COMPILER))
                continue
            if mode == "inference" and traces_inference_as_no_grad():
                replay.routes.append(replace(replay.routes[-1], mode=mode))
                continue
            try:
                replay.routes.append(Route("aot", mode, self._aot(request, mode)))
            except Exception as error:
                replay.routes.append(Route("aot", mode, error=trouble(error)))
        return replay

    def _eager(self, request: Request, mode: str, replay: ReplayedCall) -> tuple[Step, ...]:
        log = _OpLister(self._settings, self._kernels, self._registry, replay.composites)
        with self._fake, self._under(request, mode) as (args, kwargs), log:
            result = request.called.func(*args, **kwargs)
        replay.returns = dtypes_in(result)
        if any(step.kind == "op" for step in log.steps):  # Then casts are by the way.
            replay.composites.pop("aten.to.dtype", None)
        return tuple(log.steps)

    def _aot(self, request: Request, mode: str) -> tuple[Step, ...]:
        def call(*tensors: torch.Tensor) -> Any:
            supply = iter(tensors)
            args, kwargs = request.called.arguments(lambda _: next(supply))
            return request.called.func(*args, **kwargs)

        def take(gm: fx.GraphModule, example_inputs: Any) -> None:
            raise _Traced(gm)

        with self._under(request, mode) as arguments:
            tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
            try:
                aot_function(call, take)(*tensors)
            except _Traced as traced:
                nodes = [node for node in traced.args[0].graph.nodes if not (request.writes and _copies_input(node))]
                return tuple(filter(None, map(_fx_step, nodes)))
        return ()

    @contextmanager
    def _under(self, request: Request, mode: str) -> Iterator[tuple[Args, Kwargs]]:
        specs = request.called.tensors()
        # To show training, something must need a gradient.
        spare = [spec for spec in specs if spec.dtype.is_floating_point and mode == "train"][:1]
        wanted = [spec for spec in specs if spec.requires_grad] or spare

        def make(spec: TensorSpec) -> torch.Tensor:
            tensor = blank(spec).requires_grad_(any(spec is other for other in wanted))
            return tensor.clone() if request.writes and tensor.requires_grad else tensor

        # The imitation must not take their device for one that the user's line has asked for.
        with torch.inference_mode(False), torch.enable_grad(), self._fake, torch_function_off():
            arguments = request.called.arguments(make)
        dtype = getattr(torch, request.autocast or self._settings.dtype)
        region = torch.autocast(self._settings.device, dtype, enabled=request.autocast is not None)
        with torch.inference_mode(mode == "inference"), torch.set_grad_enabled(mode == "train"), region:
            yield arguments


class _Traced(Exception):
    """Ends AOTAutograd's work once it has the forward graph."""


class _OpLister(TransparentDispatchMode):
    """Lists the ops that reach a backend. Where autograd is off it also sees the composite ops around them."""

    def __init__(self, settings: Settings, kernels: AutocastKernels, registry: Registry, seen: dict[str, Op]) -> None:
        super().__init__(settings, kernels, Undo())
        self.steps: list[Step] = []
        self._registry, self._seen = registry, seen
        self._open: tuple[Op, ...] = ()

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        if self._registry.splits(op):
            return self.open_composite(op, args, kwargs, caller)
        result = op.overload(*args, **kwargs)
        self._seen.update((outer.name, outer) for outer in self._open)
        self.steps.append(replace(step_of(op, tensors, result), via=tuple(outer.base for outer in self._open)))
        return result

    def open_composite(self, op: Op, args: Args, kwargs: Kwargs, caller: Caller) -> Any:
        listed = self.kernels.running.listed
        is_autocasts = op.base == "to" and listed is not None and listed.claims_cast(args[0], listed.target)
        outer = self._open
        self._open = outer if is_autocasts else (*outer, op)
        result = super().open_composite(op, args, kwargs, caller)
        self._open = outer
        return result


def _copies_input(node: fx.Node) -> bool:
    """AOTAutograd copies an input of the graph before it is written. Within a model the tensor is no input."""
    return node.target is torch.ops.aten.clone.default and node.all_input_nodes[0].op == "placeholder"


def _fx_step(node: fx.Node) -> Step | None:
    if not isinstance(node.target, OpOverload | HigherOrderOperator):
        return None
    operands = fx.node.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
    # Mutating custom ops are wrapped in auto_functionalized.
    target = next((item for item in (node.target, *node.args) if isinstance(item, OpOverload)), None)
    if target is None:
        return Step(str(node.target), dtypes_in(operands), dtypes_in(node.meta.get("val")))
    return step_of(describe(target), operands, node.meta.get("val"))
