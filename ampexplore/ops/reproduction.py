"""Writes a fault as a few lines of plain torch, which raise until it is mended."""

from __future__ import annotations

from typing import Any

import torch

from ..analysis.words import listing
from ..model.dtypes import HALVES
from ..runtime.internals.structures import map_tensors, named_leaves
from .attempts import WrongResult, gradients_under
from .calling import Victim
from .conditions import OWN_BACKEND, Assignment, Reuse
from .example import Operand, renumbered
from .faults import OpFault
from .subject import Subject

_LITERALS = (int, float, bool, str, type(None), torch.dtype)
_MOST_NAMED = 4


class _Variable(str):
    """Stands for a tensor in a container that is being written out."""

    def __repr__(self) -> str:
        return str(self)


class Reproduction:
    """`op` and `reference` are what the code calls the two."""

    def __init__(self, subject: Subject, fault: OpFault, op: str, reference: str) -> None:
        self._subject, self._fault, self._condition = subject, fault, fault.condition
        self._example = fault.condition.example
        self._op, self._reference = op, reference

    def code(self) -> str:
        fault = self._fault
        lines = self._operands()
        if fault.check == "op-unwritten":
            lines.append("torch.use_deterministic_algorithms(True, warn_only=True)  # Fills torch.empty with NaN.")
        if fault.check == "op-fake":
            lines += self._fake()
        elif fault.damage:
            lines += self._damage()
        elif fault.result and fault.result.step:
            lines += self._finite_difference()
        elif fault.result:
            lines += self._comparison(fault.result)
        else:
            lines += self._forward("out", self._op)
            if fault.attempt.failure and fault.attempt.failure.phase == "backward":
                lines += [*self._incoming(), *self._backward("got", "out", self._trained())]
        return "\n".join(lines)

    def _operands(self) -> list[str]:
        """The lines that turn the example's tensors and modules into the condition's."""
        condition, example = self._condition, self._example
        given = listing([name for name, thing in example.arguments.items() if not _is_literal(thing)], most=8)
        source = "the example" if example is self._subject.example else condition.name.partition(",")[0]
        unnamed = [name for name in (self._op, self._reference) if name in ("op", "reference")]
        unnamed = unnamed if self._subject.reference else [name for name in unnamed if name == "op"]
        lines = [f"# With {given} from {source}{f', and your {listing(unnamed)}' if unnamed else ''}:"]
        if condition.autocast and self._subject.program.settings.imitated:
            lines.append(f"# They must be on a real {self._subject.program.settings.rules} device.")
        assignments = list(condition.assignments)
        if casts := self._casts_of_whole_modules():
            lines += [f"{variable}.to(torch.{condition.dtype})" for variable in example.module_variables]
            assignments = [assignment for assignment in assignments if assignment not in casts]
        assigned = {assignment.name for assignment in assignments}
        loose = [operand for operand in example.operands.values() if not operand.places]
        held = [operand for operand in example.operands.values() if operand.places and operand.name in assigned]
        lines += [f"{one.name} = {_origin(one)}" for one in (*loose, *held) if _origin(one) != one.name]
        if any("generator=g" in assignment.expression for assignment in assignments):
            lines.append(f"g = torch.Generator().manual_seed({self._subject.seed})")
        lines += [f"{name} = {expression}" for name, expression in assignments]
        if trained := [operand for operand in loose if operand.tensor.requires_grad]:
            leaves = [f"{one.name}.detach(){'.requires_grad_()' * condition.needs_grad(one)}" for one in trained]
            lines.append(f"{', '.join(operand.name for operand in trained)} = {', '.join(leaves)}")
        lines += [
            f"{place.code}.data = {operand.name}.detach().clone()" for operand in held for place in operand.places
        ]
        for operand in example.operands.values():
            if operand.tensor.requires_grad and not condition.needs_grad(operand) and condition.mode == "train":
                lines += [f"{place.code}.requires_grad_(False)" for place in operand.places[:1]]
        return lines

    def _casts_of_whole_modules(self) -> list[Assignment]:
        """The assignments that `Module.to` stands for, if all the floats of all modules get the condition's dtype."""
        condition = self._condition
        held = [operand.name for operand in self._example.floats if operand.places]
        casts = [Assignment(name, f"{name}.to(torch.{condition.dtype})") for name in held]
        return casts if set(casts) <= set(condition.assignments) else []

    def _variable(self, name: str, side: str = "out") -> str:
        """How the code reads an operand, on the side of the op's `out` or of the `expected` result."""
        operand = self._example.operands[name]
        if not operand.places:
            return name
        if side == "out":
            return operand.places[0].code
        if self._has_wide_copy:
            return operand.places[0].code.replace("op", "wide", 1)
        return next((one.code for one in operand.places if one.is_of_reference), operand.places[0].code)

    @property
    def _has_wide_copy(self) -> bool:
        return not self._subject.reference and self._example.module_variables == ["op"]

    def _arguments(self, template: str = "{0}", only: tuple[str, ...] | None = None) -> str:
        """The arguments of the call. The template applies to `only` some operands, or to all floats."""
        example, written = self._example, self._fault.attempt.in_place

        def variable(tensor: torch.Tensor) -> _Variable:
            name = example.name_of(tensor)
            is_meant = name in only if only is not None else tensor.is_floating_point()
            text = template.format(name) if is_meant else name
            return _Variable(f"{text}.clone()" if name in written and not self._is_written(name) else text)

        def spelled(name: str, argument: Any) -> str:
            if not all(isinstance(leaf, (torch.Tensor, *_LITERALS)) for _, leaf in named_leaves(argument)):
                return name
            return repr(map_tensors(variable, renumbered(argument, self._condition.numbers), objects=0))

        named = list(example.arguments.items())
        positional = [spelled(*pair) for pair in named[: len(example.args)]]
        return ", ".join([*positional, *(f"{name}={spelled(name, given)}" for name, given in example.kwargs.items())])

    def _is_written(self, name: str) -> bool:
        result = self._fault.result
        return bool(result and result.result.kind in ("written", "change") and result.result.source == name)

    def _forward(self, target: str, fn: str) -> list[str]:
        condition = self._condition
        if condition.backend and fn == self._op and condition.backend != OWN_BACKEND:
            fn = f'torch.compile(lambda *a, **k: {fn}(*a, **k), backend="{condition.backend}")'
        lines = [f"{target} = {fn}({self._arguments()})"]
        if condition.reuse is Reuse.SECOND_FORWARD and target == "out":
            lines.append(f"{fn}({self._arguments('{0}.flip(-1)', condition.varied)})")
        regions = {"no_grad": ["torch.no_grad()"], "inference": ["torch.inference_mode()"]}.get(condition.mode, [])
        if condition.autocast:
            regions.append(f'torch.autocast("{self._subject.program.settings.rules}", torch.{condition.autocast})')
        if not regions:
            return lines
        return [f"with {', '.join(regions)}:", *(f"    {line}" for line in lines)]

    def _outputs(self) -> list[str]:
        only = self._condition.only_output
        return [name for name in self._subject.differentiated if only in (None, name)]

    def _access(self, variable: str, output: str) -> str:
        """Such as `out[1]`. The reference may hold its outputs in another kind of container."""
        if variable == "expected":
            output = next((theirs for theirs, ours in self._subject.output_names.items() if ours == output), output)
        return variable + output.removeprefix("output")

    def _incoming(self) -> list[str]:
        lines = []
        for index, output in enumerate(self._outputs()):
            out, generator = (
                self._access("out", output),
                f"torch.Generator().manual_seed({self._subject.seed_of(output)})",
            )
            lines.append(f"dy = (torch.randn({out}.shape, generator={generator}) + 0.5).to({out})")
            if self._condition.incoming != "dy":
                lines.append(f"dy = {self._condition.incoming}")
            if len(self._outputs()) > 1:
                lines.append(f"dy{index} = dy")
        return lines

    def _backward(self, target: str, variable: str, inputs: str) -> list[str]:
        outputs = [self._access(variable, output) for output in self._outputs()]
        seeds = [f"dy{index}" for index in range(len(outputs))] if len(outputs) > 1 else ["dy"]
        if variable == "expected":
            plain = "" if self._subject.reference else ".contiguous()"
            seeds = [f"{seed}.to({output}){plain}" for seed, output in zip(seeds, outputs, strict=False)]
        roots, incoming = (
            f"[{', '.join(names)}]" if len(outputs) > 1 else "".join(names) for names in (outputs, seeds)
        )
        if self._subject.accumulates and not inputs.startswith("["):
            return [
                f"{inputs}.grad = None",
                f"torch.autograd.backward({roots}, {incoming})",
                f"{target} = {inputs}.grad",
            ]
        call = f"torch.autograd.grad({roots}, {inputs}, {incoming}"
        last = f"{target} = {call}{', allow_unused=True' if inputs.startswith('[') else ''})[0]"
        if self._condition.reuse is Reuse.SECOND_BACKWARD and variable == "out":
            return [f"{call}, retain_graph=True, allow_unused=True)", last]
        return [last]

    def _trained(self) -> str:
        names = [self._variable(result.source) for result in gradients_under(self._condition)]
        if len(names) > _MOST_NAMED and self._example.module_variables:
            loose = [name for name in names if name in self._example.operands]
            names = [*loose, f"*(p for p in {self._example.module_variables[0]}.parameters() if p.requires_grad)"]
        return names[0] if len(names) == 1 and "*" not in names[0] else f"[{', '.join(names)}]"

    def _expected(self) -> list[str]:
        """In float32 where that is simple, since half precision has errors of its own."""
        condition, holds_weights = self._condition, bool(self._example.module_variables)
        if self._has_wide_copy:
            plain = self._arguments("{0}.float().contiguous()")
            return ["import copy", "wide = copy.deepcopy(op).float()", f"expected = wide({plain})"]
        if not self._subject.reference:
            template = "{0}.contiguous()" if holds_weights else "{0}.float().contiguous()"
            return [f"expected = {self._op}({self._arguments(template)})"]
        if condition.dtype in HALVES and not (condition.autocast or holds_weights or self._fault.attempt.in_place):
            return [f"expected = {self._reference}({self._arguments('{0}.float()')})"]
        return self._forward("expected", self._reference)

    def _comparison(self, wrong: WrongResult) -> list[str]:
        result, lines = wrong.result, self._expected()
        got, wanted = "got", "wanted"
        if result.kind in ("written", "change"):
            got, theirs = self._variable(result.source), self._variable(result.source, "expected")
            lines = [f"before = {got}.clone()", *lines, f"wanted = {theirs}.clone()"]
            lines += [f"{got}.data.copy_(before)", *self._forward("out", self._op)]
            if result.kind == "change":
                got, wanted = f"({got} - before)", "(wanted - before)"
        elif result.kind == "output":
            lines += self._forward("out", self._op)
            got, wanted = self._access("out", result.source), self._access("expected", result.source)
        elif wrong.deviation.mismatch == "missing":
            return [*self._forward("out", self._op), f"assert {self._access('out', self._outputs()[0])}.requires_grad"]
        else:
            lines += [*self._forward("out", self._op), *self._incoming()]
            lines += self._backward("wanted", "expected", self._variable(result.source, "expected"))
            lines += self._backward("got", "out", self._variable(result.source))
        deviation = wrong.deviation
        if deviation.mismatch == "shape":
            return [*lines, f"assert {got}.shape == {wanted}.shape"]
        if wrong.is_exact:
            return [*lines, f"assert torch.equal({got}, {wanted})"]
        if wrong.counted:
            got, wanted = (f"{one}[{wrong.counted.format(wanted)}]" for one in (got, wanted))
        is_complex = any(cell.result == result.name and "complex" in cell.dtype for cell in self._fault.attempt.cells)
        wide = "cdouble" if is_complex else "double"
        apart, size = f"({got}.{wide}() - {wanted}).norm", f"{wanted}.{wide}().norm"
        bound = f"{min(deviation.allowed, 0.75 * deviation.error):.2g}"
        if deviation.kind == "row":
            return [*lines, f"assert {apart}(dim=-1).max() <= {bound} * {size}(dim=-1).mean()"]
        return [*lines, f"assert {apart}() <= {bound} * {size}()"]

    def _damage(self) -> list[str]:
        damage = self._fault.damage
        assert damage
        forward = self._forward("out", self._op)
        backward = self._backward("got", "out", self._trained()) if damage.phase == "backward" else []
        incoming = self._incoming() if backward else []
        if damage.victim is Victim.UNDECLARED:
            calls = (f"    {line}" for line in (*forward, *incoming, *backward))
            return [
                "from torch._subclasses.schema_check_mode import SchemaCheckMode",
                "with SchemaCheckMode():",
                *calls,
            ]
        if damage.is_outside:
            return [*forward, *incoming, *backward, "# Run it under compute-sanitizer or valgrind to see the write."]
        if damage.victim is Victim.OPERAND:
            victim = self._variable(damage.name)
            lines = [f"before = {victim}.detach().clone()", *forward, *incoming, *backward]
        else:
            victim = self._access("out", damage.name)
            if damage.victim is Victim.INCOMING_GRADIENT:
                victim = f"dy{self._outputs().index(damage.name)}" if len(self._outputs()) > 1 else "dy"
            lines = [*forward, *incoming, f"before = {victim}.detach().clone()", *backward]
        return [*lines, f"assert torch.equal({victim}, before)"]

    def _fake(self) -> list[str]:
        outputs = list(self._subject.output_names.values())
        pairs = ", ".join(f"({self._access('fake', name)}, {self._access('out', name)})" for name in outputs)
        return [
            *self._forward("out", self._op),
            "with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):",
            *(f"    {line}" for line in self._forward("fake", self._op)),
            f"for said, real in [{pairs}]:",
            "    assert (said.dtype, said.shape, said.stride()) == (real.dtype, real.shape, real.stride())",
        ]

    def _finite_difference(self) -> list[str]:
        wrong = self._fault.result
        assert wrong
        name = self._variable(wrong.result.source)
        seeds = [f"dy{index}" for index in range(len(self._outputs()))] if len(self._outputs()) > 1 else ["dy"]
        terms = [
            f"({self._access('out', one)}.cdouble() * {seed}.conj()).sum().real"
            for one, seed in zip(self._outputs(), seeds, strict=True)
        ]
        return [
            "torch.manual_seed(0)",
            *self._forward("out", self._op),
            *self._incoming(),
            *self._backward("got", "out", name),
            f"step, loss = {wrong.step}, []",
            f"for {name}.data in ({name}.data + step, {name}.data - step):",
            "    torch.manual_seed(0)",
            *(f"    {line}" for line in self._forward("out", self._op)),
            f"    loss.append({' + '.join(terms)})",
            "change = (loss[0] - loss[1]) / 2",
            f"assert abs(change - (got.conj() * step).sum().real) <= {wrong.deviation.allowed:.2g} * abs(change)",
        ]


def _origin(operand: Operand) -> str:
    return operand.places[0].code if operand.places else operand.path


def _is_literal(thing: Any) -> bool:
    return all(isinstance(leaf, _LITERALS) for _, leaf in named_leaves(thing))
