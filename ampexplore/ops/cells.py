"""Compares each result of one call with the wide run's, and makes a cell of the table of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from ..analysis.masks import NO_MASK, Masks
from ..analysis.words import count, percent
from ..model import thresholds
from ..model.deviation import Deviation, Mismatch
from ..model.dtypes import HALVES, name_of
from ..model.op_check import Cell
from ..runtime.stats.distance import is_finite, mismatches, plain
from .attempts import OpAttempt, OpResult, WrongResult, gradients_under
from .calling import Called
from .conditions import Condition, Family, Reuse
from .example import Tensors
from .judging import ResultJudge, size_of
from .location import located
from .subject import Subject
from .wide import Jitter

INTERPRETER_LACKS_BFLOAT16 = "Triton's interpreter cannot compute in bfloat16."
_RANDOM = "It depends on random numbers, which the two draw apart."


@dataclass(slots=True)
class Yardsticks:
    """What holds for all conditions. `usual_sizes` has the size of each result where it was first right."""

    masks: Masks
    is_random: bool
    usual_sizes: dict[str, float] = field(default_factory=dict)


def results_of(condition: Condition, wide: Called) -> list[OpResult]:
    """The results to judge: the outputs, the operands that the wide run writes, and the gradients.

    A written operand counts as it is afterwards, unless it is an output. If it changes little, the change counts too.
    """
    example = condition.example
    results = [OpResult("output", name, name) for name in wide.outputs]
    for damage in wide.damages:
        if not damage.is_forward_write_to_operand:
            continue
        operand = example.operands[damage.name]
        is_written_twice = operand.places and condition.reuse is Reuse.SECOND_FORWARD
        if is_written_twice or not example.is_shared(operand):
            continue
        if not damage.is_returned:
            results.append(OpResult("written", operand.name, f"{operand.path} after the call"))
        # A wrong update hardly shows in the weight.
        change = OpResult("change", operand.name, f"change of {operand.path}")
        if operand.is_float and _size_beside_operand(change, wide) < thresholds.RUINED_OUTPUT:
            results.append(change)
    if condition.mode == "train" and wide.ran_backward:
        results += gradients_under(condition)
    return results


def _size_beside_operand(change: OpResult, wide: Called) -> float:
    step = change.of(wide)
    assert step is not None
    return size_of(step) / (size_of(wide.operands[change.source]) or 1.0)


class CellMaker:
    """For the three calls of one attempt: `ours`, the `wide` one, and its `peer`, the reference in our dtypes."""

    def __init__(
        self,
        subject: Subject,
        yardsticks: Yardsticks,
        attempt: OpAttempt,
        tensors: Tensors,
        ours: Called,
        wide: Called,
        peer: Called | None,
    ) -> None:
        self._subject, self._yardsticks, self._attempt, self._tensors = subject, yardsticks, attempt, tensors
        self._condition = attempt.condition
        self._ours, self._wide, self._peer = ours, wide, peer
        self._jittered: dict[tuple[float, int], list[Called]] = {}
        wide_dtype = name_of(subject.wide)
        self._truth_name = f"the reference's in {wide_dtype}"
        if not subject.reference:
            self._truth_name = f"the op's own in a plain {wide_dtype} call"

    def add_cells(self) -> None:
        for result in results_of(self._condition, self._wide):
            if not (self._ours.error and result.kind == "gradient"):
                self._attempt.cells.append(self._cell(result))
        self._note_other_dtypes()

    def _cell(self, result: OpResult) -> Cell:
        truth, got = result.of(self._wide), result.of(self._ours)
        assert truth is not None
        if got is None and result.kind == "gradient" and not truth.any():
            got = truth
        if got is None:
            how = "is missing" + (": no output has a gradient function" if result.kind == "gradient" else "")
            return self._mismatched(result, "missing", how)
        if got.shape != truth.shape:
            how = f"has the shape {list(got.shape)}, where {self._truth_name} has {list(truth.shape)}"
            return self._mismatched(result, "shape", how)
        has_floats = any(
            tensor.is_floating_point() or tensor.is_complex() for tensor in (truth, *self._tensors.values())
        )
        return self._judged(result, got, truth) if has_floats else self._exact(result, got, truth)

    def _exact(self, result: OpResult, got: torch.Tensor, truth: torch.Tensor) -> Cell:
        """Whole numbers that come from whole numbers have no rounding to excuse them."""
        different = mismatches(got, truth)
        share = different / max(truth.numel(), 1)
        cell = Cell(self._condition.name, result.name, name_of(got.dtype), "right", share, 0.0)
        if not different:
            return cell
        if self._yardsticks.is_random:
            return replace(cell, outcome="skipped", detail=_RANDOM)
        how, where = f"differs from the reference's in {count(different, 'element')}", located(got, truth, 0)
        deviation = Deviation("output", result.name, share, allowed=math.ulp(0), tolerance=0)
        self._attempt.wrong.append(WrongResult(result, deviation, how, where, is_exact=True))
        return replace(cell, outcome="wrong", detail=f"It {how}. {where}")

    def _mismatched(self, result: OpResult, mismatch: Mismatch, how: str) -> Cell:
        deviation = Deviation("output", result.name, math.inf, allowed=1, tolerance=1, mismatch=mismatch)
        self._attempt.wrong.append(WrongResult(result, deviation, how))
        return Cell(self._condition.name, result.name, "", "wrong", math.inf, detail=f"It {how}.")

    def _judged(self, result: OpResult, got: torch.Tensor, truth: torch.Tensor) -> Cell:
        cell = Cell(
            self._condition.name,
            result.name,
            name_of(self._ours.operands[result.source].dtype if result.kind == "change" else got.dtype),
            "right",
        )
        peer = result.of(self._peer) if self._peer else None
        if self._yardsticks.is_random and peer is not None and peer.shape == truth.shape:
            truth, peer = peer, None  # Another dtype draws other numbers.
        if peer is None or peer.shape != truth.shape:
            peer = truth.to(got.dtype)  # The best that any op could give.
        is_defined = _where_defined(truth, result)
        if is_defined is not None and result.kind == "output" and self._is_given_nan():
            is_defined = None  # The op must pass it on.
        if is_defined is not None and self._is_nan_by_itself(result, truth):
            how = "has NaN in every dtype, though the operands and the outputs are finite"
            return replace(self._mismatched(result, "nonfinite", how), dtype=cell.dtype)
        if is_defined is not None and not is_defined.any():
            return replace(cell, outcome="skipped", detail="It has no finite value to be compared with.")

        def defined(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if is_defined is None else plain(tensor).where(is_defined, 0)

        def jittered(roundoff: float, seed: int) -> list[torch.Tensor]:
            moved = (result.of(run) for run in self._jittered_runs(roundoff, seed))
            return [defined(tensor) for tensor in moved if tensor is not None and tensor.shape == truth.shape]

        sizes = self._yardsticks.usual_sizes
        judge = ResultJudge(result.name, defined(truth), self._coarsest_format, self._yardsticks.masks, jittered)
        usual_size = sizes.get(result.name, 1.0)
        found = judge.deviation(defined(got), defined(peer), usual_size, self._harmless(result, usual_size))
        cell = replace(cell, error=found.error, allowed=found.allowed)
        if reason := self._why_undecided(result, found, got, truth):
            return replace(cell, outcome="skipped", detail=reason)
        if not found.is_off:
            if result.name not in sizes:
                sizes[result.name] = size_of(truth) or 1.0
            return cell
        where = located(defined(got), defined(truth), min(found.allowed, thresholds.RUINED_OUTPUT))
        wrong = WrongResult(result, found, self._how(found, got), where, counted=self._counted(result, is_defined))
        self._attempt.wrong.append(wrong)
        return replace(cell, outcome="wrong", detail=f"It {wrong.how}. {where}".rstrip())

    def _is_nan_by_itself(self, result: OpResult, truth: torch.Tensor) -> bool:
        """With no reference, the wide run has the op's faults too. A NaN that only backward makes is still one."""
        if self._subject.reference or result.kind != "gradient" or not plain(truth).isnan().any():
            return False
        return all(map(is_finite, (*self._tensors.values(), *self._wide.outputs.values())))

    def _is_given_nan(self) -> bool:
        return self._condition.is_as_given and any(plain(tensor).isnan().any() for tensor in self._tensors.values())

    def _counted(self, result: OpResult, is_defined: torch.Tensor | None) -> str:
        if self._yardsticks.masks.edge_of_output(result.name) != NO_MASK:
            return f"{{0}}.abs() < {thresholds.LEAST_MASK:g}"
        return "" if is_defined is None else "{0}.isfinite()"

    def _harmless(self, result: OpResult, usual_size: float) -> float:
        """An absolute error that is no fault, however small the result is."""
        if result.kind == "change":  # The stored tensor is rounded, perhaps at each of a few steps.
            stored = self._ours.operands[result.source]
            return torch.finfo(stored.dtype).eps * size_of(stored)
        if self._condition.family is Family.RANGE:  # One rounding of the size that it has on the example.
            return thresholds.THRESHOLDS[self._coarsest_format].roundoff * usual_size
        return 0.0

    def _why_undecided(self, result: OpResult, found: Deviation, got: torch.Tensor, truth: torch.Tensor) -> str | None:
        """Why a result can be called neither right nor wrong."""
        if found.is_off and torch.bfloat16 in self._ours.inspector.interpreted:
            return INTERPRETER_LACKS_BFLOAT16
        if found.is_off and self._yardsticks.is_random and (not found.mismatch or is_finite(got)):
            return _RANDOM
        is_saturated = self._condition.is_scaled_up and result.kind == "gradient" and not found.mismatch
        if found.is_off and is_saturated and size_of(got) > thresholds.TIMES_VANISHED * size_of(truth):
            return "The true gradient all but vanishes, and leaves only the rounding of its terms."
        if found.allowed == math.inf:
            return f"The reference has inf or NaN in {name_of(got.dtype)} too."
        if not found.is_off and found.error > thresholds.RUINED_OUTPUT:
            return "Rounding alone decides this result."
        return None

    def _jittered_runs(self, roundoff: float, seed: int) -> list[Called]:
        if self._yardsticks.is_random:
            return []
        if (roundoff, seed) not in self._jittered:
            jitters = (Jitter(roundoff, seed, sign) for sign in (1, -1))
            runs = [self._subject.call_wide(self._condition, self._tensors, jitter) for jitter in jitters]
            self._jittered[roundoff, seed] = [run for run in runs if not run.error]
        return self._jittered[roundoff, seed]

    @cached_property
    def _coarsest_format(self) -> str:
        """What the op may round to: the dtypes of its operands and outputs, and those that its reference uses."""
        dtypes = {tensor.dtype for tensor in (*self._tensors.values(), *self._ours.outputs.values())}
        if self._peer:
            dtypes |= self._peer.inspector.dtypes
        elif self._condition.autocast:
            dtypes.add(getattr(torch, self._condition.autocast))
        halves = set(map(name_of, dtypes)).intersection(HALVES)
        return max(["float32", *halves], key=lambda name: thresholds.THRESHOLDS[name].roundoff)

    def _how(self, found: Deviation, got: torch.Tensor) -> str:
        if found.mismatch and is_finite(got):
            return f"is finite where {self._truth_name} is not"
        if found.mismatch:
            return f"has {'NaN' if plain(got).isnan().any() else 'inf'} where {self._truth_name} has not"
        error, allowed = percent(found.error), percent(found.allowed)
        if found.kind == "row":
            return f"has a row that is {error} away from {self._truth_name}"
        return f"is {error} away from {self._truth_name}, where rounding explains {allowed}"

    def _note_other_dtypes(self) -> None:
        """Which dtype a mix of operands should give is a matter of taste, so only plainer calls count."""
        condition = self._condition
        is_plain_autocast = condition.autocast and condition.dtype == "float32"
        if not (self._peer and (condition.is_as_given or condition.family is Family.DTYPE or is_plain_autocast)):
            return
        for name, theirs in self._peer.outputs.items():
            got = self._ours.outputs.get(name, theirs)
            if got.dtype is not theirs.dtype:
                self._attempt.other_dtypes[name] = name_of(got.dtype), name_of(theirs.dtype)


def _where_defined(truth: torch.Tensor, result: OpResult) -> torch.Tensor | None:
    """None for everywhere. An op may give what it likes where the truth is NaN, or where a derivative is infinite."""
    if is_finite(truth):
        return None
    return plain(truth).isfinite() if result.kind == "gradient" else ~plain(truth).isnan()
