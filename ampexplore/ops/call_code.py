"""Writes the calls of one condition as lines of plain torch. `reproduction.py` puts them together."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from ..analysis.words import listing
from ..runtime.internals.structures import map_tensors, named_leaves
from .attempts import gradients_under
from .conditions import OWN_BACKEND, Assignment, Condition, Reuse
from .example import Operand, renumbered
from .subject import Subject

# The variables that hold what the op returns, and what its reference does.
OUT, EXPECTED = "out", "expected"

_LITERALS = (int, float, bool, str, type(None), torch.dtype)
_MOST_NAMED = 4


class _Variable(str):
    """Stands for a tensor in a container that is being written out."""

    def __repr__(self) -> str:
        return str(self)


class CallCode:
    """`op` and `reference` are what the code calls the two. Each call gets its own copy of the `copied` operands."""

    def __init__(
        self, subject: Subject, condition: Condition, op: str, reference: str, copied: Collection[str]
    ) -> None:
        self.op, self.reference = op, reference
        self._subject, self._condition, self._example = subject, condition, condition.example
        self._copied = copied
        self.outputs = [name for name in subject.differentiated if condition.only_output in (None, name)]

    # The operands.

    def operands(self) -> list[str]:
        """The lines that turn the example's tensors and modules into the condition's."""
        condition, operands = self._condition, self._example.operands.values()
        lines = self._opening_comments()
        assignments = list(condition.assignments)
        if casts := self._casts_of_whole_modules():
            lines += [f"{variable}.to(torch.{condition.dtype})" for variable in self._example.module_variables]
            assignments = [assignment for assignment in assignments if assignment not in casts]
        assigned = {assignment.name for assignment in assignments}
        arguments = [operand for operand in operands if not operand.places]
        weights = [operand for operand in operands if operand.places and operand.name in assigned]
        for operand in (*arguments, *weights):
            origin = operand.places[0].code if operand.places else operand.path
            if origin != operand.name:
                lines.append(f"{operand.name} = {origin}")
        if any("generator=g" in assignment.expression for assignment in assignments):
            lines.append(f"g = torch.Generator().manual_seed({self._subject.seed})")
        lines += [f"{name} = {expression}" for name, expression in assignments]
        return lines + self._leaves(arguments) + self._weights_put_back(weights)

    def _opening_comments(self) -> list[str]:
        example, settings = self._example, self._subject.program.settings
        given = listing([name for name, thing in example.arguments.items() if not _is_literal(thing)], most=8)
        source = "the example" if example is self._subject.example else self._condition.name.partition(",")[0]
        comment = f"# With {given} from {source}"
        functions = [self.op, self.reference] if self._subject.reference else [self.op]
        if unnamed := [name for name in functions if name in ("op", "reference")]:
            comment += f", and your {listing(unnamed)}"
        if self._condition.autocast and settings.imitated:
            return [f"{comment}:", f"# They must be on a real {settings.rules} device."]
        return [f"{comment}:"]

    def _casts_of_whole_modules(self) -> list[Assignment]:
        """The assignments that `Module.to` stands for, if all the floats of all modules get the condition's dtype."""
        condition = self._condition
        held = [operand.name for operand in self._example.floats if operand.places]
        casts = [Assignment(name, f"{name}.to(torch.{condition.dtype})") for name in held]
        return casts if set(casts) <= set(condition.assignments) else []

    def _leaves(self, arguments: list[Operand]) -> list[str]:
        names, values = [], []
        for operand in arguments:
            if operand.tensor.requires_grad:
                trained = ".requires_grad_()" if self._condition.needs_grad(operand) else ""
                names.append(operand.name)
                values.append(f"{operand.name}.detach(){trained}")
        return [f"{', '.join(names)} = {', '.join(values)}"] if names else []

    def _weights_put_back(self, changed: list[Operand]) -> list[str]:
        lines = [f"{place.code}.data = {one.name}.detach().clone()" for one in changed for place in one.places]
        if self._condition.mode == "train":
            for operand in self._example.operands.values():
                if operand.places and operand.tensor.requires_grad and not self._condition.needs_grad(operand):
                    lines.append(f"{operand.places[0].code}.requires_grad_(False)")
        return lines

    @property
    def has_wide_copy(self) -> bool:
        """Whether the op is a module with no reference, so that the code compares it with a copy named `wide`."""
        return not self._subject.reference and self._example.module_variables == ["op"]

    def operand(self, name: str, side: str = OUT) -> str:
        """How the code reads an operand, on the op's side or on the reference's."""
        places = self._example.operands[name].places
        if not places:
            return name
        if side == OUT:
            return places[0].code
        if self.has_wide_copy:
            return places[0].code.replace("op", "wide", 1)
        return next((place.code for place in places if place.is_of_reference), places[0].code)

    # Forward.

    def arguments(self, template: str = "{0}", only: Collection[str] | None = None) -> str:
        """The arguments of a call. The template applies to `only` some operands, or to all floats."""
        example = self._example

        def variable(tensor: torch.Tensor) -> _Variable:
            name = example.name_of(tensor)
            is_meant = tensor.is_floating_point() if only is None else name in only
            text = template.format(name) if is_meant else name
            return _Variable(f"{text}.clone()" if name in self._copied else text)

        def spelled(name: str, argument: Any) -> str:
            if not all(isinstance(leaf, (torch.Tensor, *_LITERALS)) for _, leaf in named_leaves(argument)):
                return name
            return repr(map_tensors(variable, renumbered(argument, self._condition.numbers), objects=0))

        positional = [spelled(name, given) for name, given in list(example.arguments.items())[: len(example.args)]]
        keywords = [f"{name}={spelled(name, given)}" for name, given in example.kwargs.items()]
        return ", ".join([*positional, *keywords])

    def forward(self, target: str = OUT) -> list[str]:
        """A call in the condition's mode and autocast: of the reference for `EXPECTED`, and otherwise of the op."""
        condition = self._condition
        fn = self.reference if target == EXPECTED else self.op
        if target != EXPECTED and condition.backend not in (None, OWN_BACKEND):
            fn = f'torch.compile(lambda *a, **k: {fn}(*a, **k), backend="{condition.backend}")'
        lines = [f"{target} = {fn}({self.arguments()})"]
        if target == OUT and condition.reuse is Reuse.SECOND_FORWARD:
            lines.append(f"{fn}({self.arguments('{0}.flip(-1)', condition.varied)})")
        regions = {"no_grad": ["torch.no_grad()"], "inference": ["torch.inference_mode()"]}.get(condition.mode, [])
        if condition.autocast:
            regions.append(f'torch.autocast("{self._subject.program.settings.rules}", torch.{condition.autocast})')
        return within(f"with {', '.join(regions)}:", lines) if regions else lines

    def output(self, name: str, variable: str = OUT) -> str:
        """Such as `out[1]`. The reference may hold its outputs in another kind of container."""
        if variable == EXPECTED:
            name = next((theirs for theirs, ours in self._subject.output_names.items() if ours == name), name)
        return variable + name.removeprefix("output")

    # Backward.

    def incoming_name(self, output: str) -> str:
        return f"dy{self.outputs.index(output)}" if len(self.outputs) > 1 else "dy"

    def incoming(self) -> list[str]:
        lines = []
        for name in self.outputs:
            output = self.output(name)
            generator = f"torch.Generator().manual_seed({self._subject.seed_of(name)})"
            lines.append(f"dy = (torch.randn({output}.shape, generator={generator}) + 0.5).to({output})")
            if self._condition.incoming != "dy":
                lines.append(f"dy = {self._condition.incoming}")
            if self.incoming_name(name) != "dy":
                lines.append(f"{self.incoming_name(name)} = dy")
        return lines

    def gradient(self, target: str, operand: str, side: str = OUT) -> list[str]:
        """Lines that put the gradient of one operand into `target`."""
        leaf, (roots, seeds) = self.operand(operand, side), self._roots_and_seeds(side)
        if self._subject.accumulates:
            return [f"{leaf}.grad = None", f"torch.autograd.backward({roots}, {seeds})", f"{target} = {leaf}.grad"]
        call = f"torch.autograd.grad({roots}, {leaf}, {seeds}"
        return [*self._first_of_two(call, side), f"{target} = {call})[0]"]

    def backward(self) -> list[str]:
        """Lines that run the op's whole backward."""
        leaves = [self.operand(result.source) for result in gradients_under(self._condition)]
        if len(leaves) > _MOST_NAMED and self._example.module_variables:
            weights = f"*(p for p in {self._example.module_variables[0]}.parameters() if p.requires_grad)"
            leaves = [*(name for name in leaves if name in self._example.operands), weights]
        roots, seeds = self._roots_and_seeds(OUT)
        call = f"torch.autograd.grad({roots}, [{', '.join(leaves)}], {seeds}, allow_unused=True"
        return [*self._first_of_two(call, OUT), f"{call})"]

    def _first_of_two(self, open_call: str, side: str) -> list[str]:
        is_twice = side == OUT and self._condition.reuse is Reuse.SECOND_BACKWARD
        return [f"{open_call}, retain_graph=True)"] if is_twice else []

    def _roots_and_seeds(self, side: str) -> tuple[str, str]:
        roots, seeds = [], []
        for name in self.outputs:
            root, seed = self.output(name, side), self.incoming_name(name)
            if side == EXPECTED:
                seed += f".to({root})" if self._subject.reference else f".to({root}).contiguous()"
            roots.append(root)
            seeds.append(seed)
        if len(roots) == 1:
            return roots[0], seeds[0]
        return f"[{', '.join(roots)}]", f"[{', '.join(seeds)}]"


def within(header: str, lines: list[str]) -> list[str]:
    return [header, *(f"    {line}" for line in lines)]


def _is_literal(thing: Any) -> bool:
    return all(isinstance(leaf, _LITERALS) for _, leaf in named_leaves(thing))
