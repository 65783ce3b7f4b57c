"""Writes a fault as a few lines of plain torch, which raise until it is mended."""

from __future__ import annotations

from typing import Any

import torch

from ..analysis.words import listing
from ..model.dtypes import HALVES
from ..runtime.internals.structures import map_tensors, named_leaves
from .attempts import WrongResult, gradients_under
from .calling import Victim
from .conditions import OWN_BACKEND, Reuse
from .example import Operand, renumbered
from .faults import OpFault
from .subject import Subject

_LITERALS = (int, float, bool, str, type(None), torch.dtype)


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
        condition, example = self._condition, self._example
        assigned = {assignment.name for assignment in condition.assignments}
        result = self._fault.result.result.source if self._fault.result else None
        used = [
            operand
            for operand in example.operands.values()
            if not operand.places or operand.name in assigned or operand.name == result or not self._is_as_held(operand)
        ]
        given = listing([name for name, thing in example.arguments.items() if not _is_literal(thing)], most=8)
        source = "the example" if example is self._subject.example else condition.name.partition(",")[0]
        lines = [f"# With {given} from {source}:"]
        for operand in used:
            origin = operand.places[0].code if operand.places else operand.path
            if origin != operand.name:
                lines.append(f"{operand.name} = {origin}")
        if any("generator=g" in assignment.expression for assignment in condition.assignments):
            lines.append(f"g = torch.Generator().manual_seed({self._subject.seed})")
        lines += [f"{name} = {expression}" for name, expression in condition.assignments]
        if loose := [operand for operand in used if operand.tensor.requires_grad and not operand.places]:
            leaves = [f"{one.name}.detach(){'.requires_grad_()' * condition.needs_grad(one)}" for one in loose]
            lines.append(f"{', '.join(operand.name for operand in loose)} = {', '.join(leaves)}")
        return lines + [self._put_back(operand) for operand in used if operand.places]

    def _is_as_held(self, operand: Operand) -> bool:
        return self._condition.needs_grad(operand) == operand.tensor.requires_grad and len(operand.places) == 1

    def _put_back(self, operand: Operand) -> str:
        value = operand.name
        if not operand.is_buffer:
            frozen = "" if self._condition.needs_grad(operand) else ", requires_grad=False"
            value = f"torch.nn.Parameter({value}.detach(){frozen})"
        return " = ".join([operand.name, *(place.code for place in operand.places), value])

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
        return bool(result and result.result.kind == "written" and result.result.source == name)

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
        call = f"torch.autograd.grad({roots}, {inputs}, {incoming}"
        last = f"{target} = {call}{', allow_unused=True' if inputs.startswith('[') else ''})[0]"
        if self._condition.reuse is Reuse.SECOND_BACKWARD and variable == "out":
            return [f"{call}, retain_graph=True, allow_unused=True)", last]
        return [last]

    def _trained(self) -> str:
        names = [
            result.source
            for result in gradients_under(self._condition)
            if not self._example.operands[result.source].places
        ]
        names = names or [
            self._example.operands[result.source].places[0].code for result in gradients_under(self._condition)
        ]
        return names[0] if len(names) == 1 else f"[{', '.join(names)}]"

    def _expected(self) -> list[str]:
        """In float32 where converting the arguments is enough, since half precision has errors of its own."""
        condition = self._condition
        if not self._subject.reference:
            return [f"expected = {self._op}({self._arguments('{0}.float().contiguous()')})"]
        holds_weights = any(operand.places for operand in self._example.operands.values())
        if condition.dtype in HALVES and not (condition.autocast or holds_weights or self._fault.attempt.in_place):
            return [f"expected = {self._reference}({self._arguments('{0}.float()')})"]
        return self._forward("expected", self._reference)

    def _comparison(self, wrong: WrongResult) -> list[str]:
        result, lines = wrong.result, self._expected()
        got, wanted = "got", "wanted"
        if result.kind == "written":
            lines = [f"before = {result.source}.clone()", *lines, f"wanted = {result.source}.clone()"]
            lines += [f"{result.source}.copy_(before)", *self._forward("out", self._op)]
            got = result.source
        elif result.kind == "output":
            lines += self._forward("out", self._op)
            got, wanted = self._access("out", result.source), self._access("expected", result.source)
        else:
            lines += [*self._forward("out", self._op), *self._incoming()]
            lines += self._backward("wanted", "expected", result.source) + self._backward("got", "out", result.source)
        deviation = wrong.deviation
        if deviation.mismatch == "shape":
            return [*lines, f"assert {got}.shape == {wanted}.shape"]
        if wrong.has_holes:
            got, wanted = (f"{one}[{wanted}.isfinite()]" for one in (got, wanted))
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
        if damage.is_outside:
            return [*forward, *incoming, *backward, "# Run it under compute-sanitizer or valgrind to see the write."]
        if damage.victim is Victim.OPERAND:
            operand = self._example.operands[damage.name]
            victim = operand.places[0].code if operand.places else operand.name
            lines = [f"before = {victim}.detach().clone()", *forward, *incoming, *backward]
        else:
            victim = self._access("out", damage.name)
            if damage.victim is Victim.INCOMING_GRADIENT:
                victim = f"dy{self._outputs().index(damage.name)}" if len(self._outputs()) > 1 else "dy"
            lines = [*forward, *incoming, f"before = {victim}.detach().clone()", *backward]
        return [*lines, f"assert torch.equal({victim}, before)"]

    def _fake(self) -> list[str]:
        output = next((cell.result for cell in self._fault.attempt.cells if cell.result.startswith("output")), "output")
        real, fake = self._access("out", output), self._access("fake", output)
        return [
            *self._forward("out", self._op),
            "with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):",
            *(f"    {line}" for line in self._forward("fake", self._op)),
            f"assert ({fake}.dtype, {fake}.shape, {fake}.stride()) == ({real}.dtype, {real}.shape, {real}.stride())",
        ]

    def _finite_difference(self) -> list[str]:
        wrong = self._fault.result
        assert wrong
        name = wrong.result.source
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


def _is_literal(thing: Any) -> bool:
    return all(isinstance(leaf, _LITERALS) for _, leaf in named_leaves(thing))
