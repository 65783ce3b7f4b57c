"""Calls the op, or its reference, once: forward and backward, on copies of the operands."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..model.graph import Phase, Site
from ..runtime.internals import frames
from ..runtime.internals.storage import address_of
from ..runtime.internals.structures import all_tensors
from ..runtime.internals.tensors import version_if_counted
from ..runtime.program.outputs import outputs_in
from ..runtime.program.run import leaves_of, nodes_behind
from .conditions import Condition, Reuse
from .example import Operand, Tensors
from .guards import GuardedCopy, PlainCopy, poison_for, same_bits
from .inspector import Inspector, Poison

# Gives the gradient that comes in for an output, by its name, or None if it gets none.
Incoming = Callable[[str, torch.Tensor], torch.Tensor | None]


class Victim(Enum):
    OPERAND = "operand"
    OUTPUT = "output"
    INCOMING_GRADIENT = "incoming gradient"
    ALLOCATION = "allocation"
    UNDECLARED = "argument of a custom op that its schema does not list as written"


class Damage(NamedTuple):
    """A write into a tensor, or outside it if `is_outside`.

    - `is_declared`: autograd was told, by `mark_dirty`, by an in-place op or by a custom op's schema.
    - `is_returned`: the tensor is among the outputs. `site`: where it was allocated.
    """

    victim: Victim
    name: str
    phase: Phase
    is_outside: bool = False
    is_declared: bool = False
    is_returned: bool = False
    site: Site | None = None

    @property
    def is_forward_write_to_operand(self) -> bool:
        """The only kind of write that an op may have a right to."""
        return self.victim is Victim.OPERAND and self.phase == "forward" and not self.is_outside


@dataclass(slots=True)
class Called:
    """What one call gave.

    - `outputs`: by their place. `differentiable`: the names of those that have a gradient function.
    - `numbers`: the names of those that were returned as numbers, lists or arrays.
    - `gradients`: by the operand's name. One that is None is absent.
    - `given`, `operands`: the values of the operands before and after forward.
    - `phase`: where `error` was raised. `is_random`: it drew random numbers.
    """

    inspector: Inspector
    outputs: Tensors = field(default_factory=dict)
    differentiable: set[str] = field(default_factory=set)
    numbers: set[str] = field(default_factory=set)
    gradients: Tensors = field(default_factory=dict)
    given: Tensors = field(default_factory=dict)
    operands: Tensors = field(default_factory=dict)
    damages: list[Damage] = field(default_factory=list)
    error: Exception | None = None
    phase: Phase = "forward"
    is_random: bool = False
    ran_backward: bool = False


class OneCall:
    """One call of `fn`. `region` is entered around forward. If it `accumulates`, backward writes `grad`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        condition: Condition,
        inspector: Inspector,
        poison: Poison | None,
        region: Callable[[], AbstractContextManager[Any]] = nullcontext,
        accumulates: bool = False,
    ) -> None:
        self._accumulates = accumulates
        self._fn, self._condition, self._poison, self._region = fn, condition, poison, region
        self._inspector = inspector
        self._called = Called(inspector)
        self._placed: dict[tuple[Victim, str], GuardedCopy | PlainCopy] = {}
        self._leaves: Tensors = {}

    def run(self, tensors: Tensors, incoming: Incoming, device: str) -> Called:
        """What `fn` raises is a part of the result."""
        condition, called = self._condition, self._called
        given = {name: self._operand(operand, tensors[name]) for name, operand in condition.example.operands.items()}
        undo = self._inspector.undo
        with condition.example.held(given), ExitStack() as stack:
            # A cache or a list that this call fills must not reach the next.
            stack.callback(undo.restore)
            undo.keep_at_start(condition.example.stateful, code=[])
            try:
                outputs = self._forward(given, tensors, device)
                if condition.mode == "train":
                    called.phase = "backward"
                    self._backward(outputs, incoming)
            except Exception as error:
                frames.tidy_traceback(error)
                called.error = error
        return called

    def _place(self, victim: Victim, name: str, source: torch.Tensor) -> torch.Tensor:
        placed: GuardedCopy | PlainCopy
        if self._poison:
            placed = GuardedCopy(source, poison_for(source.dtype) if self._poison.around else 0)
        else:
            placed = PlainCopy(source)
        self._placed[victim, name] = placed
        self._inspector.undo.note_new(placed.tensor)
        return placed.tensor

    def _operand(self, operand: Operand, source: torch.Tensor) -> torch.Tensor:
        place = partial(self._place, Victim.OPERAND, operand.name)
        tensor, leaf = operand_under(self._condition, operand, source, place)
        if leaf is not None:
            self._leaves[operand.name] = leaf
        return tensor

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Compiled code runs without the inspector, which would otherwise see dynamo's and AOTAutograd's tracing."""
        with nullcontext() if self._condition.backend else self._inspector:
            yield

    def _forward(self, given: Tensors, sources: Tensors, device: str) -> Tensors:
        condition, called = self._condition, self._called
        versions = {name: version_if_counted(tensor) for name, tensor in given.items()}
        generators = _generator_states(device)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(condition.mode == "inference"))
            stack.enter_context(torch.set_grad_enabled(condition.mode == "train"))
            if condition.autocast:
                stack.enter_context(torch.autocast(device, getattr(torch, condition.autocast)))
            returned = self._call(given)
            if condition.reuse is Reuse.SECOND_FORWARD:
                self._call(given | _other_values(condition, sources))
        called.is_random = _generator_states(device) != generators or self._inspector.has_own_generator
        outputs = all_outputs_in(returned)
        called.outputs = {name: output.detach().clone() for name, output in outputs.items()}
        called.numbers = outputs.keys() - dict(all_tensors(returned, "output"))
        called.differentiable = {name for name, output in outputs.items() if output.requires_grad}
        called.given, called.operands = sources, dict(sources)
        addresses = {address_of(output) for output in outputs.values()}
        for damage in self._damages("forward"):
            if damage.is_forward_write_to_operand:
                tensor = given[damage.name]
                is_counted = version_if_counted(tensor) != versions[damage.name]
                is_dirty = is_counted and any(output is tensor for output in outputs.values())
                is_declared = is_dirty or address_of(tensor) in self._inspector.announced
                damage = damage._replace(is_declared=is_declared, is_returned=address_of(tensor) in addresses)
                called.operands[damage.name] = tensor.detach().clone()
            called.damages.append(damage)
        return outputs

    def _call(self, given: Tensors) -> Any:
        args, kwargs = self._condition.example.call_with(given, self._condition.numbers)
        with self._region(), self._watched():
            return self._fn(*args, **kwargs)

    def _backward(self, outputs: Tensors, incoming: Incoming) -> None:
        called = self._called
        seeds = {name: incoming(name, output) for name, output in outputs.items() if output.requires_grad}
        sources = {name: seed for name, seed in seeds.items() if seed is not None}
        if not (sources and self._leaves):
            return
        roots, leaves = [outputs[name] for name in sources], list(self._leaves.values())
        is_twice = self._condition.reuse is Reuse.SECOND_BACKWARD
        for keeps_graph in (True, False) if is_twice else (False,):
            placed = [self._place(Victim.INCOMING_GRADIENT, name, seed) for name, seed in sources.items()]
            with self._watched():
                gradients = self._gradients(roots, leaves, placed, keeps_graph)
        called.ran_backward = True
        pairs = zip(self._leaves, gradients, strict=True)
        called.gradients = {name: gradient.detach() for name, gradient in pairs if gradient is not None}
        if self._condition.is_expanded:
            # Rows that are one piece of memory have only the sum of their gradients.
            for name in called.gradients.keys() & set(self._condition.varied):
                gradient = called.gradients[name]
                called.gradients[name] = gradient.mean(0, keepdim=True).expand_as(gradient).contiguous()
        if not self._poison:
            return
        called.damages += self._damages("backward")
        for name, output in outputs.items():
            is_dense = output.layout is torch.strided and not output.is_nested
            if is_dense and not same_bits(output.detach(), called.outputs[name]):
                called.damages.append(Damage(Victim.OUTPUT, name, "backward"))

    def _gradients(
        self, roots: list[torch.Tensor], leaves: list[torch.Tensor], seeds: list[torch.Tensor], keeps_graph: bool
    ) -> Sequence[torch.Tensor | None]:
        """`autograd.grad` touches nothing of the user's, but a reentrant checkpoint refuses it."""
        if not self._accumulates:
            return torch.autograd.grad(roots, leaves, seeds, retain_graph=keeps_graph, allow_unused=True)
        for leaf in leaves_of(roots, nodes_behind(roots)):
            self._inspector.undo.keep(leaf)
            leaf.grad = None
        torch.autograd.backward(roots, seeds, retain_graph=True)  # The graph may go on into the user's own.
        return [leaf.grad for leaf in leaves]

    def _damages(self, phase: Phase) -> Iterator[Damage]:
        """The writes since this was last asked."""
        for (victim, name), placed in self._placed.items():
            is_written, is_overrun = placed.writes()
            if is_written:
                yield Damage(victim, name, phase)
            if is_overrun:
                yield Damage(victim, name, phase, is_outside=True)
        while self._inspector.undeclared:
            name, site = self._inspector.undeclared.pop(0)
            yield Damage(Victim.UNDECLARED, name, phase, site=site)
        known = {damage.site for damage in self._called.damages if damage.victim is Victim.ALLOCATION}
        for allocation in self._inspector.allocations:
            if allocation.site not in known and allocation.memory.is_overrun():
                yield Damage(Victim.ALLOCATION, "", phase, is_outside=True, site=allocation.site)


def operand_under(
    condition: Condition, operand: Operand, source: torch.Tensor, place: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The tensor that a call is given, and the leaf behind it if it gets a gradient. `place` copies a plain tensor."""
    if operand.is_subclass and not operand.tensor.requires_grad:
        return operand.tensor, None
    tensor = place(source) if operand.is_plain else source.clone()
    needs_grad = condition.needs_grad(operand)
    if isinstance(operand.tensor, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=needs_grad)
    leaf = tensor.requires_grad_() if needs_grad else None
    if needs_grad and not isinstance(tensor, nn.Parameter):
        tensor = Computed.apply(tensor)  # An activation is no leaf, and only so may an op write it in place.
    if operand.is_plain:
        vars(tensor).update(vars(operand.tensor))  # Such as a weight's `scale` or `main_grad`.
    return tensor, leaf


def all_outputs_in(returned: Any) -> Tensors:
    """The tensors and numbers that an op returns, with the tensors within plain objects."""
    return outputs_in(returned) | dict(all_tensors(returned, "output"))


class Computed(torch.autograd.Function):
    """The same memory and strides, as the result of an earlier op."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0]


def _other_values(condition: Condition, sources: Tensors) -> Tensors:
    """Copies of the arguments, with those that the condition varies in reverse."""
    others = {}
    for name, operand in condition.example.operands.items():
        if operand.is_plain and not operand.places:
            other = sources[name].flip(-1) if name in condition.varied else sources[name].clone()
            other.requires_grad_(condition.needs_grad(operand))
            others[name] = other.clone()
            vars(others[name]).update(vars(operand.tensor))
    return others


def _generator_states(device: str) -> tuple[Any, ...]:
    states = [torch.get_rng_state()]
    if device != "cpu":
        states.append(torch.get_device_module(device).get_rng_state())
    return *(state.numpy().tobytes() for state in states), random.getstate()
