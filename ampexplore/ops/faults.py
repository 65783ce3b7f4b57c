"""Groups the wrong cells of the table by the fault behind them, so that one fault gives one finding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from ..model import thresholds
from ..model.dtypes import HALVES, is_float
from .attempts import OpAttempt, OpResult, WrongResult, is_fault
from .calling import Damage, Victim
from .conditions import Condition, Family, Reuse
from .inspector import Poison

# Such conditions change the numbers, so an op whose formula is wrong is wrong under them by other amounts.
_WITH_OTHER_NUMBERS = (Family.EXAMPLE, Family.DTYPE, Family.RANGE, Family.SIZE, Family.MIXED, Family.AUTOCAST)
_PLAIN = (Family.EXAMPLE, Family.DTYPE)
_OF_PRECISION = (*_PLAIN, Family.RANGE, Family.SIZE)
# A fault that shows in one of these may show in the others, for the same reason.
_RELATED = ({Family.MIXED, Family.AUTOCAST}, {Family.EXAMPLE, Family.DTYPE, Family.DERIVATIVE})


@dataclass(slots=True)
class OpFault:
    """One fault, with the simplest `attempt` that shows it and the `others` that show it too.

    It is a wrong `result`, a `damage`, a wrong fake kernel, or else what the attempt raised.
    `spoilt` are all the results that it makes wrong.
    `reads_outside`: the result depends on memory beside the operands' elements.
    `is_of_half_precision`: the result is right under the same condition in float32.
    """

    check: str
    attempt: OpAttempt
    result: WrongResult | None = None
    damage: Damage | None = None
    others: list[OpAttempt] = field(default_factory=list)
    spoilt: set[OpResult] = field(default_factory=set)
    reads_outside: bool = False
    is_of_half_precision: bool = False

    @property
    def condition(self) -> Condition:
        return self.attempt.condition

    def also(self, attempt: OpAttempt) -> None:
        if attempt is not self.attempt and attempt not in self.others:
            self.others.append(attempt)


def faults_in(attempts: Iterable[OpAttempt], retry: Callable[[Condition, Poison], OpAttempt] | None) -> list[OpFault]:
    """`retry` makes an attempt again with less poison, to learn where a NaN comes from."""
    ordered = sorted(attempts, key=_simplicity)
    faults = [*_damages(ordered), *_failures(ordered)]
    for fake in _fakes(ordered):
        # With no rule, autocast goes on within the real kernel, and not within the fake one.
        same = next((fault for fault in faults if fault.check == "op-autocast"), None)
        if same and fake.condition.family is Family.AUTOCAST:
            for attempt in (fake.attempt, *fake.others):
                same.also(attempt)
        else:
            faults.append(fake)
    wrong_results = [(attempt, wrong) for attempt in ordered for wrong in attempt.wrong]
    # A slight fault of forward may show first in a gradient, which it spoils too.
    wrong_results.sort(key=lambda pair: pair[1].result.phase == "backward")
    for attempt, wrong in wrong_results:
        if cause := next((fault for fault in faults if _explains(fault, attempt, wrong)), None):
            cause.also(attempt)
            cause.spoilt.add(wrong.result)
        else:
            _add_wrong_result(faults, attempt, wrong, retry)
    return sorted(faults, key=lambda fault: _simplicity(fault.attempt))


def _simplicity(attempt: OpAttempt) -> tuple[int, int]:
    """The order of trying is kept, but a layout of one operand comes before that of several."""
    condition = attempt.condition
    family = Family.EXAMPLE if condition.family in _PLAIN else condition.family
    return list(Family).index(family), len(condition.varied) if family is Family.LAYOUT else 0


def _damages(attempts: list[OpAttempt]) -> Iterator[OpFault]:
    found: dict[object, OpFault] = {}
    for attempt in attempts:
        for damage in attempt.damages:
            # A kernel that runs past the end, or works in place, does so in every tensor that it writes.
            key = damage.phase if damage.is_outside else damage.victim
            check = "op-out-of-bounds" if damage.is_outside else "op-overwrites"
            if damage.is_outside and attempt.condition.family is Family.LAYOUT:  # It ignores a destination's strides.
                check = "op-layout"
            found.setdefault(key, OpFault(check, attempt, damage=damage)).also(attempt)
    if Victim.OPERAND in found and Victim.UNDECLARED in found:  # It must not write at all.
        del found[Victim.UNDECLARED]
    yield from found.values()


def _fakes(attempts: list[OpAttempt]) -> Iterator[OpFault]:
    found: dict[str, OpFault] = {}
    for attempt in attempts:
        for mismatch in attempt.wrong_fakes[:1]:
            found.setdefault(mismatch.op, OpFault("op-fake", attempt)).also(attempt)
    yield from found.values()


def _failures(attempts: list[OpAttempt]) -> list[OpFault]:
    """One for each line that raises. Within a family, one cause may stop a phase at several lines."""
    faults: list[OpFault] = []
    has_damages = any(attempt.damages for attempt in attempts)
    for attempt in filter(is_fault, attempts):
        if attempt.condition.reuse is Reuse.SECOND_BACKWARD and has_damages:
            continue  # Autograd has noticed a write that is reported by itself.
        if same := next((fault for fault in faults if _fails_alike(fault.attempt, attempt)), None):
            same.also(attempt)
        else:
            family = attempt.condition.family
            faults.append(OpFault("op-raises" if family in _PLAIN else family.check, attempt))
    return faults


def _fails_alike(first: OpAttempt, second: OpAttempt) -> bool:
    assert first.failure and second.failure
    if first.failure.phase != second.failure.phase:
        return False
    return first.failure.site == second.failure.site or first.condition.family is second.condition.family


def _explains(fault: OpFault, attempt: OpAttempt, wrong: WrongResult) -> bool:
    """Whether a fault that is known already accounts for a wrong result."""
    family, first = attempt.condition.family, fault.condition
    if fault.damage:
        return _damage_explains(fault, attempt, wrong)
    if fault.check == "op-fake":
        return family is Family.COMPILED
    if fault.result is None:
        return False
    if attempt is fault.attempt:
        return True
    is_of_backward = fault.result.result.phase == "backward"
    if family is first.family or any({family, first.family} <= related for related in _RELATED):
        is_same_way = family is not Family.REUSE or attempt.condition.reuse is first.reuse
        return is_same_way and (fault.check != "op-unwritten" or bool(wrong.deviation.mismatch))
    if first.family is Family.RANGE and family is Family.SIZE:
        return attempt.condition.has_extreme_values and wrong.deviation.mismatch != "shape"
    # All gradients inherit an error of forward, but not one of another gradient.
    if first.family not in _PLAIN or (is_of_backward and wrong.result not in fault.spoilt):
        return False
    return _plain_fault_explains(fault, attempt, wrong)


def _damage_explains(fault: OpFault, attempt: OpAttempt, wrong: WrongResult) -> bool:
    assert fault.damage
    condition = attempt.condition
    if fault.damage.is_outside:
        return attempt is fault.attempt or attempt in fault.others or fault.check == condition.family.check
    if fault.damage.victim is Victim.UNDECLARED:
        return condition.family is Family.COMPILED
    if fault.damage.victim is Victim.INCOMING_GRADIENT:
        return condition.is_expanded
    return condition.is_expanded or condition.reuse is Reuse.SECOND_BACKWARD or condition.family is Family.COMPILED


def _plain_fault_explains(fault: OpFault, attempt: OpAttempt, wrong: WrongResult) -> bool:
    """What is wrong on the example is wrong under most conditions. A far larger error has a cause of its own."""
    plain = [shown for shown in (fault.attempt, *fault.others) if shown.condition.family in _PLAIN]
    dtypes = {shown.condition.dtype for shown in plain}
    condition = attempt.condition
    if "float32" not in dtypes and condition.dtype not in dtypes and condition.autocast not in dtypes:
        return False
    if condition.family in _WITH_OTHER_NUMBERS or wrong.deviation.mismatch == "missing":
        return True
    largest = max(one.deviation.error for shown in plain for one in shown.wrong)
    return wrong.is_exact or wrong.deviation.error <= max(
        thresholds.TIMES_JITTER * largest, thresholds.ALARMING * wrong.deviation.allowed
    )


def _add_wrong_result(
    faults: list[OpFault],
    attempt: OpAttempt,
    wrong: WrongResult,
    retry: Callable[[Condition, Poison], OpAttempt] | None,
) -> None:
    fault = OpFault(attempt.condition.family.check, attempt, wrong, spoilt={wrong.result})

    def changes_without(poison: Poison) -> bool:
        again = retry(attempt.condition, poison).wrong if retry else [wrong]
        twin = next((other for other in again if other.result == wrong.result), None)
        return twin is None or twin.deviation.error != wrong.deviation.error

    mismatch = wrong.deviation.mismatch
    has_finite_poison = attempt.condition.has_finite_poison or _is_whole_number(attempt, wrong)
    may_be_poison = mismatch == "nonfinite" or (not mismatch and has_finite_poison)
    if may_be_poison and attempt.blanks and changes_without(Poison(allocates=False)):
        fault.check = "op-unwritten"
        if same := next((other for other in faults if other.check == fault.check), None):
            assert same.result
            if same.result.result == wrong.result:
                return same.also(attempt)
    elif may_be_poison:
        fault.reads_outside = changes_without(Poison(allocates=False, around=False))
    condition = attempt.condition
    if retry and condition.dtype in HALVES and condition.family in _OF_PRECISION and fault.check != "op-unwritten":
        wide = retry(replace(condition.then(condition.example.floats, "{0}.float()"), dtype="float32"), Poison())
        fault.is_of_half_precision = wrong.result.name in wide.with_outcome("right")
    faults.append(fault)


def _is_whole_number(attempt: OpAttempt, wrong: WrongResult) -> bool:
    return any(cell.result == wrong.result.name and not is_float(cell.dtype) for cell in attempt.cells)
