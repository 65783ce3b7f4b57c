"""What trying the op under one condition has shown."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from ..model.deviation import Deviation
from ..model.graph import Failure, Phase, Site
from ..model.op_check import FAKE_KERNEL, MEMORY, Cell, CellOutcome
from ..recorder.compiled.fake_kernels import FakeMismatch
from ..runtime.internals.ops import Op
from .calling import Called, Damage
from .conditions import Condition, Family


class OpResult(NamedTuple):
    """An output, or of the operand whose variable is `source`: its gradient, its written values, or their change."""

    kind: Literal["output", "gradient", "written", "change"]
    source: str
    name: str

    def of(self, called: Called) -> torch.Tensor | None:
        if self.kind == "output":
            return called.outputs.get(self.source)
        if self.kind == "written":
            return called.operands.get(self.source)
        if self.kind == "change":
            return called.operands[self.source].double() - called.given[self.source].double()
        if self.source in called.gradients or not called.ran_backward:
            return called.gradients.get(self.source)
        return torch.zeros_like(called.operands[self.source])  # As autograd takes a gradient of None.

    @property
    def in_words(self) -> str:
        return self.name if self.kind == "written" else f"the {self.name}"

    @property
    def phase(self) -> Phase:
        return "backward" if self.kind == "gradient" else "forward"


class WrongResult(NamedTuple):
    """`how` is the rest of a sentence about the result, and `where` a sentence on the wrong elements.

    `step` is code for the step along which finite differences showed it, given the gradient `got`.
    `counted` is a template that picks, given the true result, the elements that are no mask, inf or NaN.
    `is_exact`: no difference at all is allowed.
    """

    result: OpResult
    deviation: Deviation
    how: str
    where: str = ""
    step: str = ""
    counted: str = ""
    is_exact: bool = False


@dataclass(slots=True, eq=False)
class OpAttempt:
    """What one condition has shown. It holds no tensors.

    - `failure`: what the op raised. `is_refusal`: it did so on purpose.
    - `why_illegal`: why the reference does not take the condition, so that the op was not called.
    - `damages`: the writes that it should not have made. `in_place`: the operands that it may write, and did.
    - `other_dtypes`: for an output whose dtype is not the reference's, the two.
    - `blanks`: the lines that allocated memory with no values.
    - `seconds`: the time of the op's call. `largest`: the most elements in one tensor of the wide run.
    """

    condition: Condition
    cells: list[Cell] = field(default_factory=list)
    wrong: list[WrongResult] = field(default_factory=list)
    failure: Failure | None = None
    is_refusal: bool = False
    why_illegal: str = ""
    damages: list[Damage] = field(default_factory=list)
    in_place: list[str] = field(default_factory=list)
    wrong_fakes: list[FakeMismatch] = field(default_factory=list)
    custom_ops: list[Op] = field(default_factory=list)
    other_dtypes: dict[str, tuple[str, str]] = field(default_factory=dict)
    blanks: list[Site] = field(default_factory=list)
    is_interpreted: bool = False
    has_bare_kernel: bool = False
    seconds: float = 0.0
    largest: int = 0

    def with_outcome(self, outcome: CellOutcome) -> set[str]:
        return {cell.result for cell in self.cells if cell.outcome == outcome}

    @property
    def is_judged(self) -> bool:
        """Whether the op accepted the condition, and anything came of it."""
        return any(
            cell.outcome in ("right", "wrong") and cell.result not in (MEMORY, FAKE_KERNEL) for cell in self.cells
        )

    @property
    def is_right(self) -> bool:
        return self.is_judged and not self.with_outcome("wrong")


def gradients_under(condition: Condition) -> list[OpResult]:
    example = condition.example
    trained = [one for one in example.of_op if condition.needs_grad(one) and example.is_shared(one)]
    return [OpResult("gradient", operand.name, f"gradient of {operand.path}") for operand in trained]


def is_fault(attempt: OpAttempt) -> bool:
    """Whether what the op raised is a fault.

    A caller chooses dtypes and sizes, and is told at once if those do not fit. Layouts, grad modes and autocast come
    from the code around the op.
    """
    condition, failure = attempt.condition, attempt.failure
    if failure is None:
        return False
    if condition.is_as_given:
        return True
    if attempt.is_refusal or condition.is_far_fetched:
        return False
    return failure.phase == "backward" or condition.family in (
        Family.LAYOUT,
        Family.MODE,
        Family.AUTOCAST,
        Family.REUSE,
    )
