"""`record`: observes a block of the user's own as it runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..model.recording import Recording
from ..monitor import block
from ..monitor.playback import has_losses_of
from ..monitor.settings import settings_for
from ..view import wording
from .capture import Capture
from .captured import Captured


@contextmanager
def record(*, rules: str | None = None, replay: bool = False) -> Iterator[Capture]:
    """Record the eager ops of a block, with its own autocast regions, scaler and optimizer.

    Its effects stand and its exceptions pass through. The capture is filled in when the block ends.

    Args:
        rules: whose cast lists apply: "cuda", "cpu", "xpu" or "mps". By default the tensors' device's.
        replay: keep what is needed to run the block's step again, for `diagnose`, `accuracy` and `repair`. That is
            a copy of the weights that it changes and of the optimizer's state, on the host.
    """
    if not isinstance(replay, bool):
        raise TypeError(f"replay= must be True or False, not {replay!r}.")
    run, kept = new_block(rules, replay)
    try:
        with recorded(run, kept):
            yield Capture(run)
    finally:
        if kept and run.recording.stages:
            attach_replay(run, kept)


def new_block(rules: str | None, replay: bool) -> tuple[Captured, block.Replay | None]:
    recording = Recording("recorded block", settings_for(rules), str(torch.__version__))
    run = Captured(recording, "it was recorded from a block, whose effects stand. Record it with replay=True")
    return run, block.Replay() if replay else None


@contextmanager
def recorded(run: Captured, kept: block.Replay | None) -> Iterator[None]:
    try:
        with block.observed(run.recording, kept):
            yield
    except Exception as error:
        run.exception = error
        raise
    finally:
        run.recording.notes += wording.rules_notes(run.recording.settings)


def attach_replay(run: Captured, kept: block.Replay) -> None:
    """Let the capture run again.

    In a job, the recording holds what the other ranks sent, so a replay on this rank alone takes its place.
    """
    problem = kept.problem
    if kept.program and not kept.is_of_one_rank:
        run.program = kept.program
        run.output = kept.tape.results(recorded=True)
        run.recording.has_replay = True
    elif kept.program:
        alone = Captured.of(kept.program, run.recording.title)
        if has_losses_of(kept.tape, alone) and bool(alone.exception) == bool(run.exception):
            alone.recording.notes.append("This is a replay on this rank alone, with no collectives and no update.")
            run.recording = alone.recording
            run.program = alone.program
            run.output = alone.output
        else:
            problem = "on this rank alone, it gives another loss"
            if alone.exception:
                problem += f" or raises: {alone.exception}"
    if problem:
        run.why_no_rerun = problem.rstrip(".")
        run.was_to_replay = True
        run.recording.notes.append(f"The step cannot run again: {run.why_no_rerun}.")
