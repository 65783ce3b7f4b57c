"""The conditions under which an op is tried, with a file for each family.

Within a family they go from simple to mixed, so the first that shows a fault is the simplest. Where the op or its
reference does not take a condition, the next best is tried.
"""

from __future__ import annotations

from ..attempts import OpAttempt
from ..example import Example
from ..survey import OpSurvey
from . import calls, differences, dtypes, layouts, ranges, sizes, values


def try_all(survey: OpSurvey, further: list[Example], compiled: bool) -> None:
    """From safe to bold, since on an accelerator an access out of bounds ends all work."""
    first = _try_example(survey)
    if first.failure and first.failure.phase == "forward":
        return
    dtypes.try_dtypes(survey)
    values.try_further_examples(survey, further)
    values.try_new_values(survey)
    calls.try_grad_modes(survey)
    calls.try_reuse(survey)
    ranges.try_ranges(survey)
    if compiled:
        calls.try_compiled(survey)
    if survey.tester.meeting.needs_differences and not first.failure:
        differences.try_differences(survey)
    dtypes.try_autocast(survey)
    dtypes.try_mixed_dtypes(survey)
    layouts.try_layouts(survey)
    layouts.try_incoming_gradients(survey)
    sizes.try_sizes(survey)


def _try_example(survey: OpSurvey) -> OpAttempt:
    """Also settles how gradients are taken."""
    first = survey.attempt(survey.as_given)
    if first.failure and first.failure.phase == "backward":
        survey.subject.accumulates = True
        second = survey.tester.attempt(survey.as_given)
        survey.subject.accumulates = second.failure is None
        if second.failure is None:
            return survey.keep(second)
    return first
