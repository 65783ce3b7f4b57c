"""Writes a fault as a few lines of plain torch, which raise until it is mended."""

from __future__ import annotations

from ..model.dtypes import HALVES
from .attempts import WrongResult
from .call_code import EXPECTED, CallCode, within
from .calling import Damage, Victim
from .faults import OpFault
from .subject import Subject

_FILL_EMPTY = "torch.use_deterministic_algorithms(True, warn_only=True)  # Fills torch.empty with NaN."


class Reproduction:
    """`op` and `reference` are what the code calls the two."""

    def __init__(self, subject: Subject, fault: OpFault, op: str, reference: str) -> None:
        self._subject, self._fault = subject, fault
        copied = set(fault.attempt.in_place)
        if fault.result and fault.result.result.kind in ("written", "change"):
            copied.discard(fault.result.result.source)  # The code must see what is written into it.
        self._code = CallCode(subject, fault.condition, op, reference, copied)

    def code(self) -> str:
        fault = self._fault
        lines = self._code.operands()
        if fault.check == "op-unwritten":
            lines.append(_FILL_EMPTY)
        if fault.check == "op-fake":
            lines += self._fake()
        elif fault.damage:
            lines += self._damage(fault.damage)
        elif fault.result and fault.result.step:
            lines += self._finite_difference(fault.result)
        elif fault.result:
            lines += self._comparison(fault.result)
        else:
            assert fault.attempt.failure
            lines += self._calls_until(fault.attempt.failure.phase)
        return "\n".join(lines)

    def _calls_until(self, phase: str) -> list[str]:
        code = self._code
        if phase == "forward":
            return code.forward()
        return [*code.forward(), *code.incoming(), *code.backward()]

    def _expected(self) -> list[str]:
        """In float32 where that is simple, since half precision has errors of its own."""
        code, condition = self._code, self._fault.condition
        holds_weights = bool(condition.example.module_variables)
        if code.has_wide_copy:
            plain = code.arguments("{0}.float().contiguous()")
            return ["import copy", "wide = copy.deepcopy(op).float()", f"{EXPECTED} = wide({plain})"]
        if not self._subject.reference:
            template = "{0}.contiguous()" if holds_weights else "{0}.float().contiguous()"
            return [f"{EXPECTED} = {code.op}({code.arguments(template)})"]
        if condition.dtype in HALVES and not (condition.autocast or holds_weights or self._fault.attempt.in_place):
            return [f"{EXPECTED} = {code.reference}({code.arguments('{0}.float()')})"]
        return code.forward(EXPECTED)

    def _comparison(self, wrong: WrongResult) -> list[str]:
        code, kind, source = self._code, wrong.result.kind, wrong.result.source
        if kind == "output":
            lines = [*self._expected(), *code.forward()]
            got, wanted = code.output(source), code.output(source, EXPECTED)
            if source in self._subject.numbers:
                got, wanted = (f'torch.as_tensor({side}, device="cpu")' for side in (got, wanted))
        elif kind == "gradient" and wrong.deviation.mismatch == "missing":
            return [*code.forward(), f"assert {code.output(code.outputs[0])}.requires_grad"]
        elif kind == "gradient":
            lines = [*self._expected(), *code.forward(), *code.incoming()]
            lines += code.gradient("wanted", source, EXPECTED) + code.gradient("got", source)
            got, wanted = "got", "wanted"
        else:
            got, wanted = code.operand(source), "wanted"
            lines = [f"before = {got}.clone()", *self._expected(), f"wanted = {code.operand(source, EXPECTED)}.clone()"]
            lines += [f"{got}.data.copy_(before)", *code.forward()]
            if kind == "change":
                got, wanted = f"({got} - before)", "(wanted - before)"
        return [*lines, self._assertion(wrong, got, wanted)]

    def _assertion(self, wrong: WrongResult, got: str, wanted: str) -> str:
        deviation = wrong.deviation
        if deviation.mismatch == "shape":
            return f"assert {got}.shape == {wanted}.shape"
        if wrong.is_exact:
            return f"assert torch.equal({got}, {wanted})"
        if wrong.counted:
            counted = wrong.counted.format(wanted)
            got, wanted = f"{got}[{counted}]", f"{wanted}[{counted}]"
        dtype = next(cell.dtype for cell in self._fault.attempt.cells if cell.result == wrong.result.name)
        wide = "cdouble" if "complex" in dtype else "double"
        apart, size = f"({got}.{wide}() - {wanted}.{wide}()).norm", f"{wanted}.{wide}().norm"
        # The code's reference is less exact than the check's, so the error may come out a little smaller.
        bound = f"{min(deviation.allowed, 0.75 * deviation.error):.2g}"
        if deviation.kind == "row":
            return f"assert {apart}(dim=-1).max() <= {bound} * {size}(dim=-1).mean()"
        return f"assert {apart}() <= {bound} * {size}()"

    def _damage(self, damage: Damage) -> list[str]:
        code, calls = self._code, self._calls_until(damage.phase)
        if damage.victim is Victim.UNDECLARED:
            importing = "from torch._subclasses.schema_check_mode import SchemaCheckMode"
            return [importing, *within("with SchemaCheckMode():", calls)]
        if damage.is_outside:
            return [*calls, "# Run it under compute-sanitizer or valgrind to see the write."]
        if damage.victim is Victim.OPERAND:
            victim = code.operand(damage.name)
            return [f"before = {victim}.detach().clone()", *calls, f"assert torch.equal({victim}, before)"]
        victim = code.output(damage.name) if damage.victim is Victim.OUTPUT else code.incoming_name(damage.name)
        lines = [*code.forward(), *code.incoming(), f"before = {victim}.detach().clone()", *code.backward()]
        return [*lines, f"assert torch.equal({victim}, before)"]

    def _fake(self) -> list[str]:
        code = self._code
        pairs = [f"({code.output(name, 'fake')}, {code.output(name)})" for name in self._subject.output_names.values()]
        return [
            *code.forward(),
            *within("with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):", code.forward("fake")),
            f"for said, real in [{', '.join(pairs)}]:",
            "    assert (said.dtype, said.shape, said.stride()) == (real.dtype, real.shape, real.stride())",
        ]

    def _finite_difference(self, wrong: WrongResult) -> list[str]:
        code, source = self._code, wrong.result.source
        operand = code.operand(source)
        terms = [
            f"({code.output(one)}.cdouble() * {code.incoming_name(one)}.conj()).sum().real" for one in code.outputs
        ]
        same_draws = "torch.manual_seed(0)"
        at_each_end = [same_draws, *code.forward(), f"loss.append({' + '.join(terms)})"]
        return [
            same_draws,
            *code.forward(),
            *code.incoming(),
            *code.gradient("got", source),
            f"step, loss = {wrong.step}, []",
            *within(f"for {operand}.data in ({operand}.data + step, {operand}.data - step):", at_each_end),
            "change = (loss[0] - loss[1]) / 2",
            f"assert abs(change - (got.conj() * step).sum().real) <= {wrong.deviation.allowed:.2g} * abs(change)",
        ]
