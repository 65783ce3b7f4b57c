"""The op and its reference, and the three calls of each condition: op, reference, and wide run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from ..rerun.upcast import full_float32
from ..runtime.autocast.kernels import AutocastKernels
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.program.names import Names
from ..runtime.program.program import Program
from .calling import Called, Incoming, OneCall
from .conditions import Condition, Reuse
from .example import Example, Modules, Tensors
from .inspector import Inspector, Poison
from .wide import InFloat64, Jitter, widened_to


class Subject:
    """`program` is the op with its example. Without a `reference`, the op's own run in float32 is the wide one.

    - `wide`: the dtype of the wide run.
    - `output_names`: the op's name for each output of the reference.
    - `differentiated`: the outputs that get a gradient.
    - `numbers`: the outputs that either side returns as numbers, lists or arrays.
    - `reference_backward_error`: what the reference's backward raises on the example. It is then left out.
    - `accumulates`: the op refuses `autograd.grad`, so gradients are taken by `backward`.
    - `calls`: how often the op's forward has run.
    """

    def __init__(self, program: Program, reference: Callable[..., Any] | None, seed: int) -> None:
        self.program, self.reference, self.seed = program, reference, seed
        self.device = program.settings.device
        self._reference_names = Names(reference, program.args, program.kwargs) if reference else None
        self.example = self.example_of(program.args, program.kwargs)
        self.wide = torch.float64 if reference or self.example.dtype == "float64" else torch.float32
        self.output_names: dict[str, str] = {}
        self.differentiated: list[str] = []
        self.numbers: set[str] = set()
        self.reference_backward_error: str | None = None
        self.accumulates = False
        self.calls = 0
        self._drawn = lru_cache(maxsize=8)(_drawn)  # The three calls of a condition get the same.
        self._kernels: AutocastKernels | None = None
        self._fakes: dict[Any, Any] = {}

    def example_of(self, args: Args, kwargs: Kwargs) -> Example:
        names = self.program.names.with_arguments(self.program.fn, args, kwargs)
        ours = _modules_in(self.program.fn, "op", names)
        theirs = _modules_in(self.reference, "reference", self._reference_names) if self._reference_names else []
        example = Example(names.arguments, args, kwargs, ours, theirs)
        if not self.reference:
            example.share_all()
        return example

    @property
    def trained_elsewhere(self) -> list[str]:
        """The tensors that require a gradient and that the op refers to by name. They are no operands."""
        names = self.program.names
        operands = {id(operand.tensor) for operand in self.example.operands.values()}
        reached = names.tensors(names.reachable[len(names.arguments) :])
        return [name for name, tensor in reached if tensor.requires_grad and id(tensor) not in operands]

    @contextmanager
    def session(self) -> Iterator[None]:
        """Calls are made within this block. Afterwards, all that they did is undone."""
        with ExitStack() as stack:
            undo, self._kernels = stack.enter_context(self.program.isolated())
            named = [self.program.names, *filter(None, [self._reference_names])]
            if self._reference_names:
                undo.keep_at_start(self._reference_names.modules(), [self.reference])
            # The op gets copies of its operands, but the very tensors that it refers to by name.
            for names in named:
                for _, tensor in names.tensors(names.reachable[len(names.arguments) :]):
                    undo.keep_exposed(tensor)
            stack.callback(self._drawn.cache_clear)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            stack.enter_context(torch.autocast(self.device, enabled=False))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # Such as NumPy's, of the overflows that we cause on purpose.
            yield

    def call_op(self, condition: Condition, tensors: Tensors, poison: Poison | None = None) -> Called:
        self.calls += 2 if condition.reuse is Reuse.SECOND_FORWARD else 1
        incoming = self.incoming(condition)
        if not condition.backend:
            return self._call(
                self.program.fn, condition, tensors, incoming, poison or Poison(is_finite=condition.has_finite_poison)
            )

        from .compiling import compiled

        with compiled(self.program, condition.backend, condition.fullgraph) as fn:
            return self._call(fn, condition, tensors, incoming, Poison())

    def call_reference(self, condition: Condition, tensors: Tensors) -> Called:
        """Under the same condition as the op, but uncompiled."""
        assert self.reference
        condition = replace(condition, backend=None)
        return self._renamed(self._call(self.reference, condition, tensors, self._for_reference(condition), None))

    def call_wide(self, condition: Condition, tensors: Tensors, jitter: Jitter | None = None) -> Called:
        """On the same values, in the wide dtype and in the plainest way: contiguous, once, and with all gradients."""
        seeds = self._for_reference(condition) if self.reference else self.incoming(condition)
        plain = replace(condition, autocast=None, mode="train", frozen=frozenset(), reuse=Reuse.NONE, backend=None)
        wide = {name: widened_to(self.wide, tensor) for name, tensor in tensors.items()}
        if jitter:
            wide = jitter.operands(condition.example, wide)

        def incoming(name: str, output: torch.Tensor) -> torch.Tensor | None:
            seed = seeds(name, output)
            if seed is None:
                return None
            return jitter.moved(seed.contiguous()) if jitter else seed.contiguous()

        if not self.reference:
            return self.call_unpoisoned(plain, wide, incoming)
        region = InFloat64.region if self.wide is torch.float64 else nullcontext
        with full_float32():
            return self._renamed(self._call(self.reference, plain, wide, incoming, None, region))

    def call_unpoisoned(self, condition: Condition, tensors: Tensors, incoming: Incoming) -> Called:
        """The op as its own reference. It finds zeros where it should not look, so that poison shows."""
        self.calls += 1
        return self._call(self.program.fn, condition, tensors, incoming, Poison(allocates=False, around=False))

    def incoming(self, condition: Condition) -> Incoming:
        """Gives the gradients that come in under a condition. They have the same values in every dtype."""
        narrowest = getattr(torch, condition.autocast or condition.dtype or "float32")

        def gradient(name: str, output: torch.Tensor) -> torch.Tensor | None:
            if name not in self.differentiated or condition.only_output not in (None, name):
                return None
            drawn = self._drawn(output.shape, self.seed_of(name), narrowest)
            return condition.laid_out(drawn.to(output.device, output.dtype))

        return gradient

    def seed_of(self, output: str) -> int:
        return self.seed + 1 + self.differentiated.index(output)

    def _for_reference(self, condition: Condition) -> Incoming:
        if self.reference_backward_error:
            return lambda name, output: None
        gradient = self.incoming(condition)
        return lambda name, output: gradient(self.output_names.get(name, name), output)

    def _renamed(self, called: Called) -> Called:
        called.outputs = {self.output_names.get(name, name): tensor for name, tensor in called.outputs.items()}
        called.differentiable = {self.output_names.get(name, name) for name in called.differentiable}
        return called

    def _call(
        self,
        fn: Callable[..., Any],
        condition: Condition,
        tensors: Tensors,
        incoming: Incoming,
        poison: Poison | None,
        region: Callable[[], Any] = nullcontext,
    ) -> Called:
        assert self._kernels
        self.program.global_state.set_generators()
        inspector = Inspector(self.program.settings, self._kernels, poison, self._fakes)
        return OneCall(fn, condition, inspector, poison, region, self.accumulates).run(tensors, incoming, self.device)

    def largest_tensor(self, condition: Condition) -> int:
        """How many elements the largest tensor of the wide run has."""
        return self.call_wide(condition, condition.tensors(self.seed)).inspector.largest


def _drawn(shape: torch.Size, seed: int, dtype: torch.dtype) -> torch.Tensor:
    """An incoming gradient. Its mean is not zero, so that sums of it do not cancel."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").add_(0.5).to(dtype)


def _modules_in(fn: Any, variable: str, names: Names) -> Modules:
    """The module that a callable is, or those that it is given or refers to."""
    named = [(variable, fn), (f"{variable}.__self__", getattr(fn, "__self__", None)), *names.reachable]
    return [(name, thing) for name, thing in named if isinstance(thing, nn.Module)]
