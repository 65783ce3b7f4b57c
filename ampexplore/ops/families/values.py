"""New values for the operands, drawn from the example's own, and what to do where those have a structure.

An op may count on its operands being probabilities, a table of cosines or sorted offsets, and its reference need not.
Such an operand shows itself when merely shuffling it parts the two. It then keeps its values in all later conditions.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...model.dtypes import HALVES
from ..attempts import OpAttempt
from ..conditions import Condition, Family
from ..example import Example, Operand
from ..guards import same_bits
from ..survey import OpSurvey


def try_further_examples(survey: OpSurvey, examples: list[Example]) -> None:
    for index, example in enumerate(examples):
        condition = Condition.of(example, f"inputs[{index}]", f"On inputs[{index}]")
        attempt = survey.attempt(condition)
        if attempt.why_illegal:
            raise ValueError(f"inputs[{index}] cannot be checked. {attempt.why_illegal} Give a list of `args` tuples.")
        if example.dtype in HALVES and "float32" in survey.accepted:
            survey.attempt(condition.cast("float32").labelled_with_dtype())


def try_new_values(survey: OpSurvey) -> None:
    """Also finds the operands that have a structure, if new values make a difference."""
    base = survey.attempts[survey.sharp.name]
    for operand in survey.example.varying:
        if _are_offsets(operand, survey.example):
            survey.structure.kept[operand] = set()
    attempt = survey.tester.attempt(_new_values(survey, base.condition))
    if base.is_judged and not _is_as_good(attempt, base):
        _find_structure(survey, base)
        if survey.structure.kept:
            attempt = survey.tester.attempt(_new_values(survey, base.condition))
    survey.keep(attempt)


def is_permutation(operand: Operand) -> bool:
    tensor = operand.tensor
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.dim() != 1 or len(tensor) < 4:
        return False
    return tensor.cpu().sort().values.tolist() == list(range(len(tensor)))


def _is_sorted(operand: Operand) -> bool:
    tensor = operand.tensor
    is_index = tensor.dtype in (torch.int32, torch.int64) and tensor.dim() == 1 and len(tensor) > 1
    return is_index and bool((tensor.diff() >= 0).all()) and bool(tensor[0] < tensor[-1])


def _are_offsets(operand: Operand, example: Example) -> bool:
    """Whether its numbers divide up a dimension. Code need not raise on others, so shuffling may not show that."""
    if not _is_sorted(operand):
        return False
    others = {size for other in example.of_op if other is not operand and other.is_plain for size in other.tensor.shape}
    tensor = operand.tensor
    return int(tensor[-1]) in others or (
        int(tensor[0]) == 0 and len(tensor) not in others and not is_permutation(operand)
    )


def redrawn(operand: Operand, shape: Sequence[int]) -> str:
    """A template for new values in a shape."""
    if is_permutation(operand):
        numbers = f"torch.arange({shape[0]})" if _is_sorted(operand) else f"torch.randperm({shape[0]}, generator=g)"
        return f"{numbers}.to({{0}})"
    drawn = f"{{0}}.flatten()[torch.randint({operand.tensor.numel()}, {tuple(shape)}, generator=g)]"
    return f"{drawn}.sort().values" if _is_sorted(operand) and len(operand.tensor) > 3 else drawn


def picked(dimension: int, indices: str) -> str:
    """A template for some slices along a dimension."""
    return f"{{0}}[{':, ' * dimension}{indices}]"


def _new_values(survey: OpSurvey, base: Condition) -> Condition:
    """A weight or a destination that is all ones or all zeros hides most mistakes in its use, so it gets noise."""
    condition = base.variant(Family.EXAMPLE, "new values", "With new values drawn from the example's")
    for operand in survey.structure.free(base.example.varying):
        tensor = operand.tensor.detach()
        is_trained_or_written = operand.tensor.requires_grad or operand.name in survey.first.in_place
        if operand.is_float and is_trained_or_written and operand.is_constant:
            noise = f"{{0}} + torch.randn({tuple(tensor.shape)}, generator=g).to({{0}}) / 8"
            condition = condition.then([operand], noise)
        elif tensor.dim():
            condition = condition.then([operand], redrawn(operand, tensor.shape))
    return condition.labelled_with_dtype()


def _is_as_good(attempt: OpAttempt, base: OpAttempt) -> bool:
    return attempt.is_judged and attempt.with_outcome("wrong") <= base.with_outcome("wrong")


def _find_structure(survey: OpSurvey, base: OpAttempt) -> None:
    """Shuffle each operand by itself. For one that does not bear it, find along which dimensions it may be sampled."""
    start = base.condition.variant(Family.DTYPE, "shuffled", "")
    for operand in survey.structure.free(survey.example.varying):
        shape, elements = tuple(operand.tensor.shape), operand.tensor.numel()
        if elements < 2:
            continue
        shuffled = start.then([operand], f"{{0}}.flatten()[torch.randperm({elements}, generator=g)].view({shape})")
        attempt = survey.tester.attempt(shuffled)
        if _is_as_good(attempt, base) and _counts_on_uniqueness(survey, base, operand):
            survey.structure.assumed.append(operand)
            survey.structure.kept[operand] = set()
            continue
        if _is_as_good(attempt, base) or (attempt.is_judged and _ignores_values(survey, start, shuffled)):
            continue
        if attempt.is_judged:
            survey.structure.assumed.append(operand)
        free = survey.structure.kept[operand] = set()
        for dimension, size in enumerate(shape):
            sampled = start.then([operand], picked(dimension, f"torch.randint({size}, ({size},), generator=g)"))
            if _is_as_good(survey.tester.attempt(sampled), base):
                free.add(dimension)


def _counts_on_uniqueness(survey: OpSurvey, base: OpAttempt, operand: Operand) -> bool:
    """Which of two writes to one place counts is a matter of chance. A gradient, however, must add them up."""
    tensor = operand.tensor
    if tensor.dtype not in (torch.int32, torch.int64) or len(tensor.cpu().unique()) < tensor.numel():
        return False
    repeated = base.condition.variant(Family.DTYPE, "repeated", "").then([operand], redrawn(operand, tensor.shape))
    attempt = survey.tester.attempt(repeated)
    return not _is_as_good(attempt, base) and any(wrong.result.phase == "forward" for wrong in attempt.wrong)


def _ignores_values(survey: OpSurvey, first: Condition, second: Condition) -> bool:
    """Whether the op gives the same outputs for other values, as one with a stale cache does."""
    subject = survey.subject
    before, after = (subject.call_op(one, one.tensors(subject.seed)).outputs for one in (first, second))
    return before.keys() == after.keys() and all(same_bits(before[name], after[name]) for name in before)
