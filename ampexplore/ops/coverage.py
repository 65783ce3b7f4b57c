"""Says what a check of an op has covered, and what it has not."""

from __future__ import annotations

from collections import defaultdict

from ..analysis.words import count, listing
from ..model.dtypes import name_of
from ..model.op_check import OpVerdict
from .attempts import OpAttempt
from .conditions import Family
from .survey import OpSurvey
from .tester import Tester


def add_coverage(verdict: OpVerdict, tester: Tester, survey: OpSurvey) -> None:
    attempts = list(survey.attempts.values())
    verdict.checked += _checked(tester, attempts)
    verdict.scope = _scope(tester)
    verdict.unsafe = {one.condition.name for one in attempts if any(damage.is_outside for damage in one.damages)}
    verdict.incomplete += _incomplete(tester, attempts) + _without_derivative(attempts) + _without_twin(tester)
    verdict.unchecked += [*_never_measured(tester, attempts), *_passed_over(attempts), *survey.left_out]


def _scope(tester: Tester) -> str:
    subject, sentences = tester.subject, []
    if not subject.reference:
        sentences.append("With no reference, it was only held to itself.")
    if not subject.differentiated:
        sentences.append("Only forward was checked.")
    elif subject.trained_elsewhere:
        sentences.append(f"The gradient of {listing(subject.trained_elsewhere)} was not checked: make it an argument.")
    return " ".join(sentences)


def _checked(tester: Tester, attempts: list[OpAttempt]) -> list[str]:
    subject, judged = tester.subject, [attempt for attempt in attempts if attempt.is_judged]
    if not judged:
        return []
    results = list(dict.fromkeys(cell.result for cell in judged[0].cells if cell.error is not None))
    against = "the reference" if subject.reference else "the op's own plain call"
    families = dict.fromkeys(attempt.condition.family.heading.lower() for attempt in judged)
    return [
        f"The {listing(results, most=6)}, against {against} in {name_of(subject.wide)}.",
        f"{count(len(judged), 'condition')}: {', '.join(families)}.",
        "What it writes in and beside its operands, and whether a result comes from memory that it never wrote.",
    ]


def _incomplete(tester: Tester, attempts: list[OpAttempt]) -> list[str]:
    """What the check could not measure on the example, in any dtype."""
    first, in_other_dtypes = attempts[0], [one for one in attempts if one.condition.family is Family.DTYPE]
    judged = {name for one in in_other_dtypes for name in one.with_outcome("right") | one.with_outcome("wrong")}
    if tester.meeting.is_random and tester.subject.reference and first.with_outcome("skipped"):
        return ["The values, since the op and its reference draw different random numbers."]
    skipped = [cell for cell in first.cells if cell.outcome == "skipped" and cell.result not in judged]
    if skipped and not (tester.meeting.is_random and not tester.subject.reference):
        return [f"The {listing([cell.result for cell in skipped])}. {skipped[0].detail}"]
    return []


def _without_derivative(attempts: list[OpAttempt]) -> list[str]:
    """Finite differences are made only where nothing else can judge a gradient."""
    cells = next((one.cells for one in attempts if one.condition.family is Family.DERIVATIVE), [])
    skipped = [cell for cell in cells if cell.outcome == "skipped"]
    return [f"The {listing([cell.result for cell in skipped])}. {skipped[0].detail}"] if skipped else []


def _without_twin(tester: Tester) -> list[str]:
    example = tester.subject.example
    apart = [one.path for one in example.of_op if one.tensor.requires_grad and not example.is_shared(one)]
    return [f"The gradient of {listing(apart)}: the reference has no weight with the same values."] if apart else []


def _never_measured(tester: Tester, attempts: list[OpAttempt]) -> list[str]:
    subject, meeting, example = tester.subject, tester.meeting, tester.subject.example
    sentences = []
    if not subject.reference:
        sentences.append(
            "Whether it computes the right thing. With no reference, a mistake that it makes in every dtype, layout "
            "and mode goes unseen, such as a wrong formula or a block that is left out. Pass reference=."
        )
    if not any(operand.tensor.requires_grad for operand in example.of_op):
        sentences.append("Gradients: no operand of the example requires one.")
    elif not subject.differentiated and not meeting.lacks_backward:
        sentences.append("Gradients: no output has one.")
    elif subject.differentiated:
        sentences.append("Second derivatives, forward-mode ones, and incoming gradients that are far from 1.")
    if subject.reference and meeting.needs_differences:
        why = (
            f"its backward raises {subject.reference_backward_error}"
            if subject.reference_backward_error
            else "it has none, or they are random"
        )
        sentences.append(f"The gradients against the reference, since {why}. Finite differences took their place.")
    if meeting.undifferentiated and not meeting.lacks_backward:
        sentences.append(f"The gradient through {listing(meeting.undifferentiated)}, which only the reference has.")
    if constant := [one.path for one in example.varying if not one.tensor.requires_grad and one.is_constant]:
        sentences.append(f"Other values of {listing(constant)}, whose elements are all equal. Give some in inputs=.")
    if example.dtype == "float64":
        sentences.append("Float64's further digits: results are allowed float32's rounding.")
    if any(attempt.is_interpreted for attempt in attempts):
        sentences.append("Races between programs, and the GPU's own arithmetic: Triton's interpreter has neither.")
    if subject.program.settings.imitated:
        sentences.append(f"The kernels of {subject.program.settings.rules}: its rules were imitated on the CPU.")
    return sentences


def _passed_over(attempts: list[OpAttempt]) -> list[str]:
    """The conditions that were refused or skipped, wholly or in part, with one sentence for each reason."""
    by_reason: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for attempt in attempts:
        cell = next((cell for cell in attempt.cells if cell.outcome in ("refused", "skipped")), None)
        is_noted = attempt.failure and (attempt.condition.family is Family.COMPILED or not attempt.is_refusal)
        if cell and not is_noted and not attempt.is_judged:
            reason = cell.detail.partition(":")[0].rstrip(".") + "." if cell.outcome == "skipped" else cell.detail
            by_reason[cell.outcome == "refused", reason].append(f'"{cell.condition}"')
    return [
        f"{listing(names)}{', which it refuses' if is_refused else ''}. {reason}"
        for (is_refused, reason), names in by_reason.items()
    ]
