"""Records a captured step once more, and refuses to go on unless it is the same step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace

import torch

from ...analysis.repetition import FirstDifference, first_parting
from ...errors import DoesNotRepeat, NoRoom
from ...model.recording import Recording
from ...model.thresholds import THRESHOLDS
from ...runtime.internals import frames
from ...runtime.memory.room import shortage_in
from ...runtime.program.outputs import outputs_in, sample_of
from ...runtime.program.program import Program
from ...runtime.stats.distance import distance, extreme, is_finite
from .collectors.base import Collector
from .observer import trace_eager


def gives_captured_outputs(program: Program, outputs: Mapping[str, torch.Tensor]) -> bool:
    """Whether they are the capture's bit for bit, and that is proof: NaN, zeros and integers may stay the same."""
    sample = program.output_sample
    floats = [tensor for tensor in sample.values() if tensor.is_floating_point()]
    is_proof = all(map(is_finite, floats)) and any(map(extreme, floats))
    return is_proof and other_output(program, outputs, noise=0.0) is None


def other_output(program: Program, outputs: Mapping[str, torch.Tensor], noise: float) -> str | None:
    """The name of an output that is further from the capture's than `noise`, as a relative L2 distance."""
    then, now = program.output_sample, sample_of(outputs)
    for name in then | now:
        if name not in then or name not in now or distance(now[name], then[name]).relative > noise:
            return name
    return None


def record_again(
    program: Program, recording: Recording, *further: Callable[..., Collector], noise: float = 0.0
) -> None:
    """Raise `DoesNotRepeat` unless the ops and their values are the capture's, within the device's own noise.

    Once a kernel has made other numbers from the same operands, the outputs may differ by `noise`, or by what is
    harmless in their dtype.
    """
    as_captured = replace(program.variant(), settings=recording.settings, region=nullcontext)
    again = Recording(recording.title, recording.settings, recording.torch_version)
    stage, outcome = trace_eager(as_captured, again, *further)
    if outcome.exception:
        frames.tidy_traceback(outcome.exception)
    if shortage := shortage_in(outcome.exception):
        raise NoRoom(shortage)
    again.add(stage)
    parting, failure = first_parting(recording, again), recording.stages["eager"].failure
    then, now = failure and failure.kind, stage.failure and stage.failure.kind
    if then != now:
        ending = f"raises {now}" if now else f"no longer raises {then}"
        first = f" {parting.sentence}" if parting and parting.is_mutual else ""
        where = recording.place(stage.failure.site if stage.failure else None)
        raise DoesNotRepeat(f"Run again, the code {ending}{f' at {where}' if where else ''}.{first}")
    if any(recording.by_id[node].short_op == "_cudnn_rnn" for node in recording.fused_dropout):
        return  # Its masks come from a state of cuDNN's own, and the runs that are compared have none.
    outputs = outputs_in(outcome.output)
    if parting and _is_other_work(parting, gives_captured_outputs(program, outputs)):
        raise DoesNotRepeat(parting.sentence)
    allowed = max(noise, THRESHOLDS[recording.settings.dtype].harmless) if parting and parting.is_noise else 0.0
    if name := other_output(program, outputs, allowed):
        raise DoesNotRepeat(parting.sentence if parting else f"Its ops have the same ranges, but `{name}` differs.")


def _is_other_work(parting: FirstDifference, has_same_outputs: bool) -> bool:
    return not parting.is_noise and (parting.reaches_backward if has_same_outputs else parting.is_mutual)
