"""The first calls, on the example: pairs the op's outputs with the reference's, and says what cannot be compared."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from ..analysis.words import count, listing
from ..model.thresholds import LEAST_MASK, RUINED_OUTPUT
from ..runtime.stats.distance import distance, extreme
from .calling import Called
from .conditions import Condition
from .refusals import first_line
from .subject import Subject


@dataclass(slots=True)
class Meeting:
    """What the first calls have shown.

    - `is_random`: the reference draws random numbers, or the op if it has none.
    - `lacks_backward`: the reference's outputs have gradients, and none of the op's has.
    - `needs_differences`: the op has gradients, and there are none to compare them with.
    - `may_mask`: an output of the reference has numbers as large as a mask's.
    - `undifferentiated`: the outputs that have a gradient only in the reference.
    """

    is_random: bool = False
    lacks_backward: bool = False
    needs_differences: bool = False
    may_mask: bool = False
    undifferentiated: list[str] = field(default_factory=list)
    output_ranks: dict[str, int] = field(default_factory=dict)


def meet(subject: Subject) -> Meeting:
    """Settle the subject's `output_names`, `differentiated` and `wide`. Raises ValueError if the two do not match."""
    condition = Condition.of(subject.example)
    tensors = condition.tensors(subject.seed)
    theirs = subject.call_reference(condition, tensors) if subject.reference else None
    if theirs and theirs.error:
        problem = f"{type(theirs.error).__name__}: {theirs.error}"
        raise ValueError(f"The reference raises on the example, so it cannot judge the op. {problem}") from theirs.error
    ours = subject.call_op(condition, tensors)
    if ours.error:  # The survey reports that.
        return Meeting()
    if not (ours.outputs or ours.damages):
        raise ValueError("The op returns no tensor and writes into none, so there is nothing to check.")
    meeting = Meeting(is_random=ours.is_random, output_ranks={name: out.dim() for name, out in ours.outputs.items()})
    subject.differentiated = [name for name in ours.outputs if name in ours.differentiable]
    subject.numbers = set(ours.numbers)
    if theirs is None:
        subject.output_names = {name: name for name in ours.outputs}
        meeting.needs_differences = bool(subject.differentiated)
        return meeting
    subject.output_names = _paired(ours, theirs)
    subject.numbers |= {subject.output_names[name] for name in theirs.numbers}
    differentiable = {subject.output_names[name] for name in theirs.differentiable}
    meeting.is_random = theirs.is_random  # If only the op draws, its results must still be the reference's.
    meeting.lacks_backward = bool(differentiable) and not subject.differentiated
    meeting.needs_differences = bool(subject.differentiated) and (meeting.is_random or not differentiable)
    meeting.undifferentiated = sorted(differentiable - ours.differentiable)
    floats = [tensor for tensor in theirs.outputs.values() if tensor.is_floating_point()]
    meeting.may_mask = any(extreme(tensor) >= LEAST_MASK for tensor in floats)
    if meeting.lacks_backward:
        subject.differentiated = [name for name in ours.outputs if name in differentiable]
    elif differentiable:
        subject.differentiated = [name for name in subject.differentiated if name in differentiable]
    _choose_wide(subject, condition)
    meeting.needs_differences |= bool(subject.reference_backward_error)
    if subject.example.unlike and not meeting.is_random and _are_far_apart(subject, ours, theirs):
        raise ValueError(
            f"The op and its reference have different values of {listing(subject.example.unlike)}. Give both the "
            "same weights, as with reference.load_state_dict(op.state_dict())."
        )
    return meeting


def _paired(ours: Called, theirs: Called) -> dict[str, str]:
    """Outputs are paired by their names if those are the same, and otherwise in order."""
    if len(ours.outputs) != len(theirs.outputs):
        raise ValueError(
            f"The outputs cannot be paired: the op returns {_described(ours)}, and the reference "
            f"{_described(theirs)}. Wrap one of them in a function that returns what the other does."
        )
    is_by_name = ours.outputs.keys() == theirs.outputs.keys()
    names = dict(zip(theirs.outputs, theirs.outputs if is_by_name else ours.outputs, strict=True))
    for their_name, name in names.items():
        shape, their_shape = list(ours.outputs[name].shape), list(theirs.outputs[their_name].shape)
        if shape != their_shape:
            raise ValueError(
                f"The outputs cannot be paired: the op's {name} has the shape {shape}, and the reference's "
                f"{their_shape}."
            )
    return names


def _described(called: Called) -> str:
    shapes = ", ".join(str(list(tensor.shape)) for tensor in called.outputs.values())
    return count(len(called.outputs), "tensor") + (f" ({shapes})" if shapes else "")


def _choose_wide(subject: Subject, condition: Condition) -> None:
    """A reference may be a kernel too, or its device may have no float64. Then float32 is as wide as it gets."""
    tensors = condition.tensors(subject.seed)
    in_float64 = subject.call_wide(condition, tensors)
    if not in_float64.error and not in_float64.inspector.interpreted:
        return
    subject.wide = torch.float32
    in_float32 = subject.call_wide(condition, tensors)
    if in_float32.error and in_float32.phase == "backward":
        subject.reference_backward_error, subject.wide = first_line(in_float32.error), torch.float64
        _choose_wide(subject, condition)
    elif error := in_float32.error:
        raise ValueError(
            f"The reference runs neither in float64 nor in float32, so it cannot judge the op. {type(error).__name__}: "
            f"{error}"
        ) from error


def _are_far_apart(subject: Subject, ours: Called, theirs: Called) -> bool:
    pairs = ((ours.outputs[subject.output_names[name]], tensor) for name, tensor in theirs.outputs.items())
    return any(distance(got, wanted).relative > RUINED_OUTPUT / 10 for got, wanted in pairs)
