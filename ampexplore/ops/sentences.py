"""The words of an op's findings."""

from __future__ import annotations

from collections.abc import Iterator

from ..analysis.words import count, listing
from ..model.dtypes import bits
from ..model.finding import Severity
from ..model.graph import Failure, Phase, Site
from ..model.op_check import OpFinding
from ..model.thresholds import ALARMING, THRESHOLDS
from .attempts import OpAttempt, WrongResult, is_fault
from .calling import Damage, Victim
from .conditions import Family
from .definitions import Definitions
from .faults import OpFault
from .refusals import headline_of
from .survey import OpSurvey

_ADVICE = {
    "op-autocast": "Give a custom Function `custom_fwd` and `custom_bwd`, or a custom op `register_autocast`.",
    "op-mixed-dtypes": "Read each operand in its own dtype, or refuse a mix.",
    "op-layout": "Use each operand's strides, or call `.contiguous()` on it first.",
    "op-gradient-layout": "Use the incoming gradient's strides, or call `.contiguous()` on it first.",
    "op-grad-mode": "Compute each result whichever other operands need a gradient.",
    "op-reuse": "Keep nothing between calls, and leave what was saved for backward as it is.",
    "op-unwritten": "Write every element, or allocate with zeros.",
    "op-out-of-bounds": "Mask the stores of the last block.",
    "op-overwrites": "Write into a new tensor.",
    "op-fake": "Have the fake kernel return the dtype, the shape and the strides that the real one does.",
    "op-compiled": "Declare all that a custom op writes in `mutates_args`, and return no view of an operand.",
}


def finding_of(fault: OpFault, definitions: Definitions, rules: str) -> OpFinding:
    attempt, condition = fault.attempt, fault.condition
    phase: Phase = "forward"
    severity: Severity = "error"
    site: Site | None = None
    if fault.damage:
        said, phase, site = _of_damage(fault, fault.damage), fault.damage.phase, fault.damage.site
    elif fault.check == "op-fake":
        mismatch = attempt.wrong_fakes[0]
        said, site = f"the fake kernel of {mismatch.op} gives {mismatch.described}.", mismatch.site
        said += " Compiled code is built on what the fake kernel says."
    elif fault.result:
        said, phase = _of_result(fault, fault.result), fault.result.result.phase
        severity = _severity(fault)
        if fault.check == "op-unwritten" and len(attempt.blanks) == 1:
            site = attempt.blanks[0]
    else:
        assert attempt.failure
        said, phase, site = f"{_raises(attempt.failure)}.", attempt.failure.phase, attempt.failure.site
        if attempt.is_interpreted and attempt.failure.kind == "InterpreterError":
            said += " That may be the interpreter's own limit: it lacks libdevice, among other things."
        if attempt.failure.phase == "forward" and condition.family is not Family.EXAMPLE:
            severity = "warning"
    message = f"{condition.phrase}, {said}"
    if fault.others:
        names = [f'"{other.condition.name}"' for other in fault.others]
        message += f" It also shows under {listing(names) if len(names) < 4 else count(len(names), 'more condition')}."
    file, line = site or definitions.of(phase) or (None, None)
    advice = _advice(fault, definitions, rules)
    finding = OpFinding(fault.check, severity, message, advice, file, line, phase=phase, condition=condition.name)
    finding.also_under = tuple(other.condition.name for other in fault.others)
    return finding


def _severity(fault: OpFault) -> Severity:
    """Of a wrong result. One that is barely beyond its allowance, and only once, may be bad luck."""
    deviations = [wrong.deviation for attempt in (fault.attempt, *fault.others) for wrong in attempt.wrong]
    if _is_only_autocasts_rounding(fault):
        return "note"
    alarming = [found for found in deviations if found.mismatch or found.excess >= ALARMING]
    if any(found.is_grave for found in alarming):
        return "error"
    return "warning" if alarming or fault.others else "note"


def _is_only_autocasts_rounding(fault: OpFault) -> bool:
    """Whether autocast has lowered a part of the op, where its reference stays float32, and nothing magnifies that."""
    for attempt in (fault.attempt, *fault.others):
        dtype = attempt.condition.autocast
        if dtype is None or any(wrong.deviation.error > THRESHOLDS[dtype].harmless for wrong in attempt.wrong):
            return False
    return fault.result is not None


def _advice(fault: OpFault, definitions: Definitions, rules: str) -> str:
    if _is_only_autocasts_rounding(fault):
        return (
            "That is the rounding of autocast's dtype. If the op must keep float32's digits, turn autocast off in it."
        )
    if fault.check == "op-autocast" and (device := definitions.other_device(rules)):
        return f'Its decorators are for {device}, and do nothing here. To check it as there, pass rules="{device}".'
    if fault.check == "op-compiled" and not fault.attempt.custom_ops:
        return ""
    if fault.check == "op-autocast" and not all(call.has_ctx for call in definitions.functions):
        return "Convert the operands to one dtype before `apply`. With `setup_context`, `custom_fwd` does not work."
    if fault.check == "op-size" and fault.reads_outside:
        return "Mask the loads of the last block."
    if fault.is_of_half_precision:
        return "Keep sums and other intermediate values in float32, and round once at the end."
    if fault.result and fault.result.deviation.mismatch == "missing":
        return "Call the kernel from an `autograd.Function` with a backward, or give a custom op `register_autograd`."
    if fault.damage and fault.damage.victim is Victim.UNDECLARED:
        return "List the argument in `mutates_args`."
    if fault.check == "op-fake" and fault.condition.family is Family.AUTOCAST:
        return "Give the op a rule by `register_autocast`, so that both kernels see the same dtypes."
    if fault.condition.only_output:
        return ""
    return _ADVICE.get(fault.check, "")


def _of_result(fault: OpFault, wrong: WrongResult) -> str:
    sentences = [f"{wrong.result.in_words} {wrong.how}.", wrong.where]
    if fault.check == "op-unwritten":
        sentences.append("It holds, or was computed from, memory that the op allocated and never wrote.")
    elif fault.reads_outside:
        sentences.append("The op reads memory that is no element of its operands or of the incoming gradient.")
    elif wrong.step:
        sentences.append("A straight-through gradient differs so on purpose.")
    elif fault.is_of_half_precision:
        sentences.append("In float32 it is right, so the op loses digits or range in half precision.")
    if others := [other.result.in_words for other in fault.attempt.wrong if other is not wrong]:
        sentences.append(f"Also wrong: {listing(others)}.")
    return " ".join(filter(None, sentences))


def _of_damage(fault: OpFault, damage: Damage) -> str:
    operands = fault.condition.example.operands
    if damage.victim is Victim.ALLOCATION:
        return f"{damage.phase} writes past the end of the tensor that is allocated here."
    if damage.victim is Victim.UNDECLARED:
        return f"{damage.name} writes an argument that is not in its `mutates_args`. Compiled code may lose that."
    if damage.victim is Victim.OPERAND:
        victim, harm = operands[damage.name].path, "Its caller, and the backward of earlier ops, may still need it."
        if damage.is_returned:
            harm = "It returns that memory too, but does not tell autograd by `ctx.mark_dirty`."
    elif damage.victim is Victim.OUTPUT:
        victim, harm = f"the {damage.name} of forward", "Its caller may still need it."
    else:
        victim = "the incoming gradient"
        harm = "After a residual connection, autograd hands the same tensor to both branches."
    if damage.is_outside:
        return f"{damage.phase} writes memory beside {victim}."
    return f"{damage.phase} overwrites {victim}. {harm}"


def _raises(failure: Failure) -> str:
    return f"{failure.phase} raises {headline_of(failure.kind, failure.message)}"


def notes_on(survey: OpSurvey, definitions: Definitions) -> Iterator[OpFinding]:
    """What its author may want to know of an op, though it is no fault."""
    attempts = list(survey.attempts.values())
    file, line = definitions.of("forward") or (None, None)
    if other := next((attempt for attempt in attempts if attempt.other_dtypes), None):
        name, (got, theirs) = next(iter(other.other_dtypes.items()))
        message = f"{other.condition.phrase}, the {name} is {got}, where the reference's is {theirs}."
        severity: Severity = "warning" if _is_needlessly_narrow(other, got, theirs) else "note"
        yield OpFinding("op-dtype", severity, message, "", file, line, condition=other.condition.name)
    for operand in survey.structure.assumed:
        message = (
            f"The op and its reference part when the values of {operand.path} are shuffled or repeated. So the op "
            "counts on a structure in them, which all further conditions keep. If it is not meant to, that is a fault."
        )
        yield OpFinding("op-assumes", "note", message, "", file, line, condition="example")
    yield from _stumbles(attempts)


def _is_needlessly_narrow(attempt: OpAttempt, got: str, theirs: str) -> bool:
    """Narrower than the reference's output and than every operand, with no autocast to ask for that."""
    condition = attempt.condition
    is_plain = condition.family is Family.EXAMPLE and "float" in got and "float" in theirs
    return is_plain and bits(got) < min(bits(theirs), bits(condition.dtype or got))


def _stumbles(attempts: list[OpAttempt]) -> Iterator[OpFinding]:
    """Errors that are loud and harm nothing, but that the op did not raise on purpose. One for each line."""
    seen: set[Site | None] = set()
    for attempt in attempts:
        failure, condition = attempt.failure, attempt.condition
        if failure is None or is_fault(attempt) or failure.site in seen:
            continue
        if condition.backend or not attempt.is_refusal:
            seen.add(failure.site)
            check = "op-compiled" if condition.backend else "op-raises"
            whole = " as one graph" if condition.backend and condition.fullgraph else ""
            message = f"{condition.phrase}{whole}, {_raises(failure)}."
            file, line = failure.site or (None, None)
            yield OpFinding(check, "note", message, "", file, line, phase=failure.phase, condition=condition.name)
