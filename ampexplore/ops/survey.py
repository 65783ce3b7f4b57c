"""Keeps the attempts of one check, and what they have shown about which conditions the op takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ..model.dtypes import HALVES
from .attempts import OpAttempt
from .conditions import Condition
from .example import Operand
from .tester import Tester


@dataclass(slots=True)
class Structure:
    """`kept` has, for each operand with a structure, the dimensions along which its slices can still be repeated.

    `assumed` are those of them on whose structure only the op counts.
    """

    kept: dict[Operand, set[int]] = field(default_factory=dict)
    assumed: list[Operand] = field(default_factory=list)

    def scalable(self, operands: Sequence[Operand]) -> list[Operand]:
        """Those that may be scaled and shifted."""
        return [one for one in self.free(operands) if one.is_float and one.can_vary and not one.is_discrete]

    def free(self, operands: Sequence[Operand]) -> list[Operand]:
        return [operand for operand in operands if operand not in self.kept]


class OpSurvey:
    """The files in `families/` choose conditions, and try them here.

    - `attempts`: by the name of their condition, that on the example first.
    - `accepted`: by dtype, the attempt on the example in each that the op takes.
    - `left_out`: sentences on what was not tried.
    """

    def __init__(self, tester: Tester, report: Callable[[str], None]) -> None:
        self.tester, self.subject, self.example = tester, tester.subject, tester.subject.example
        self.as_given = Condition.of(self.example)
        self.attempts: dict[str, OpAttempt] = {}
        self.accepted: dict[str | None, OpAttempt] = {}
        self.left_out: list[str] = []
        self.structure = Structure()
        self._report = report

    @property
    def first(self) -> OpAttempt:
        return self.attempts[self.as_given.name]

    def attempt(self, condition: Condition) -> OpAttempt:
        """Try a condition, unless that has been done, and keep it for the table."""
        if condition.name not in self.attempts:
            self._report(condition.name)
            self.keep(self.tester.attempt(condition))
        return self.attempts[condition.name]

    def keep(self, attempt: OpAttempt) -> OpAttempt:
        self.attempts[attempt.condition.name] = attempt
        return attempt

    def first_of(self, conditions: Iterable[Condition]) -> OpAttempt | None:
        """Try conditions until one is judged, and give that.

        Of the others, the table keeps the first that the op refused, or if none is judged, the first of all.
        """
        others: list[OpAttempt] = []
        judged = None
        for condition in conditions:
            attempt = self.attempts.get(condition.name)
            if attempt is None or not attempt.is_judged:
                self._report(condition.name)
                attempt = self.tester.attempt(condition)
            if attempt.is_judged:
                judged = attempt
                break
            others.append(attempt)
        refused = [other for other in others if other.failure]
        kept = [*refused[:1], judged] if judged else (refused or others)[:1]
        for attempt in kept:
            self.keep(attempt)
        return judged

    def in_first_of(self, *dtypes: str | None) -> Condition:
        """The example, in the first of these dtypes that the op takes, or else in its own."""
        return next((self.accepted[dtype].condition for dtype in dtypes if dtype in self.accepted), self.as_given)

    @property
    def sharp(self) -> Condition:
        """In float32, where the least error shows."""
        return self.as_given if self.example.dtype == "float64" else self.in_first_of("float32")

    @property
    def usual(self) -> Condition:
        """In the example's dtype, since a kernel may take another path in others."""
        return self.in_first_of(self.example.dtype, "float16", "float32")

    @property
    def half(self) -> Condition:
        """In half precision, where a sum that is not kept in float32 shows."""
        own = [self.example.dtype] if self.example.dtype in HALVES else []
        return self.in_first_of(*own, "bfloat16", "float16")
