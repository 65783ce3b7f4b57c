"""`ampexplore run`: starts the script's job, and when that has ended, prints the result and gives the exit status."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING

from ..analysis import checks
from ..analysis.words import count
from ..api.capture import Capture
from ..view.display import wrapped
from ..view.flags import for_the_command
from . import json_output
from .console import (
    CLEAN,
    FINDINGS,
    INTERRUPTED,
    SCRIPT_FAILED,
    UsageError,
    has_alarms,
    print_line,
    refusing,
    say,
    status_of,
)
from .outlet import CommandOutlet, with_rank

if TYPE_CHECKING:
    from ..api.script.job import Job
    from ..api.script.watched import WatchedRun

_SIGNS_OF_NO_GPU = ("compiled with CUDA", "NVIDIA driver")


def run_script(options: argparse.Namespace) -> int:
    _check_options(options)
    script = options.module or _checked_script(options.script)
    outlet = CommandOutlet(options, script)

    # These import torch, so a mistake in the options is told before that wait.
    from ..api.script.chosen_step import ScriptRun
    from ..api.script.job import ScriptOptions
    from ..api.script.watched import WatchedRun
    from ..runtime.internals import command

    request = ScriptOptions(
        script=script,
        is_module=bool(options.module),
        step=options.step,
        rules=options.rules,
        stop=options.stop,
        replay=outlet.diagnoses or bool(options.plan),
        inference=options.inference,
        spike=options.spike,
    )
    job = WatchedRun(request, outlet) if options.watch else ScriptRun(request, outlet)
    with command.running(), _stdout_to_stderr() if options.json else nullcontext():
        job.run(options.script_arguments)

    if job.own_failure:
        with refusing((OSError,)):
            raise job.own_failure
    if job.capture is not None:
        return _end_with_step(job, job.capture, outlet, options)
    if isinstance(job, WatchedRun):
        return _end_of_watching(job, options)
    raise UsageError(_never_reached(options.step, job.finder.counted or job.finder.served))


def _check_options(options: argparse.Namespace) -> None:
    if (options.script is None) == (options.module is None):
        raise UsageError("give a script or -m MODULE, as in: ampexplore run train.py -- its arguments")
    if options.watch and options.step != 1:
        raise UsageError("--watch finds the step by itself, so leave out --step.")
    if options.spike and (options.inference or not options.watch):
        raise UsageError("--spike needs --watch, and a loss, which --inference has not.")
    if (options.plan is None) != (options.tolerance is None):
        raise UsageError("--plan and --tolerance go together, as in --plan nvfp4,fp8 --tolerance 0.05")
    if options.plan and options.watch:
        raise UsageError("--plan needs a healthy step, and --watch looks for a bad one. Give --step in its place.")


def _checked_script(given: str) -> str:
    script = os.path.expanduser(given)
    if not os.path.isfile(script) or script.endswith(".ipynb"):
        problem = "is not a Python script" if os.path.exists(script) else "does not exist"
        raise UsageError(f"{script} {problem}. Write: ampexplore run train.py -- its arguments")
    return script


def _end_with_step(job: Job, run: Capture, outlet: CommandOutlet, options: argparse.Namespace) -> int:
    """Print the step that the job has captured, and give the exit status."""
    recording = run._captured.recording
    is_complete = job.is_complete and not checks.incomplete(recording)
    if options.json:
        print_line(_step_as_json(job, run, outlet, is_complete))
    elif not job.has_launcher:
        print(_step_as_text(run, outlet, options.watch))
    elif recording.rank == 0 and not options.watch:
        say(f"merge the ranks' files with: ampexplore show {with_rank(outlet.for_ranks, '*')}")

    status = FINDINGS if job.went_nonfinite else status_of(run.findings, is_complete)
    if isinstance(job.failure, KeyboardInterrupt):
        return INTERRUPTED
    if job.failure:
        if not options.rules and any(sign in str(job.failure) for sign in _SIGNS_OF_NO_GPU):
            say("there is no GPU here. With --rules cuda, the script runs on the CPU under CUDA's rules.")
        return FINDINGS if status == FINDINGS and _explains_failure(job, run) else SCRIPT_FAILED
    # torchrun answers any other status by killing the ranks that are still at work.
    return CLEAN if job.has_launcher else status


def _explains_failure(job: Job, run: Capture) -> bool:
    """Whether the script failed of what was found in this step."""
    is_unrelated = any(finding.check == "unrelated-exception" for finding in run.findings)
    return job.has_stopped_at_fault or (run.exception is not None and not is_unrelated)


def _step_as_json(job: Job, run: Capture, outlet: CommandOutlet, is_complete: bool) -> str:
    rank = run._captured.recording.rank
    return json_output.of_capture(
        run,
        [(finding, [rank]) for finding in run.findings],
        is_complete,
        script_failure=_failure(job),
        step=job.step,
        repair=json_output.repair_fields(outlet.repair) if outlet.repair else None,
        plan=json_output.plan_fields(outlet.plan) if outlet.plan else None,
        files=[str(path) for path in outlet.written],
    )


def _step_as_text(run: Capture, outlet: CommandOutlet, is_watched: bool) -> str:
    """The summary has any errors and warnings in full. Without those, the verdict follows and says what it covers."""
    is_clean = not has_alarms(run.findings)
    diagnosis = run._captured.recording.diagnosis
    parts = []
    if is_clean or not is_watched:  # A watch has told its errors and warnings when they came.
        parts.append(str(run))
        if is_clean:
            parts.append(str(run.findings))
        if outlet.repair:
            parts.append(outlet.repair._for_terminal)
    if diagnosis and not is_clean:
        parts += [wrapped(f"Not checked: {sentence}") for sentence in diagnosis.incomplete]
    if outlet.plan:
        parts += [str(outlet.plan), outlet.plan.code]
    return "\n\n".join(["", *map(for_the_command, parts), f"Open {outlet.written[-1]} in a browser."])


def _end_of_watching(job: WatchedRun, options: argparse.Namespace) -> int:
    """Print the verdict of a watch that has no capture to show, and give the exit status."""
    verdict = job.verdict()
    if not verdict and not job.failure:
        raise UsageError(
            "nothing was watched: the script took no training step. To watch a model serve, add --inference."
        )
    verdict = verdict or "The script failed before its first step."
    if options.json:
        print_line(json_output.without_capture(verdict, job.is_complete, script_failure=_failure(job), step=job.step))
    else:
        print_line(wrapped(verdict))

    if isinstance(job.failure, KeyboardInterrupt):
        return INTERRUPTED
    if job.failure:
        return SCRIPT_FAILED
    if job.has_launcher:
        return CLEAN
    return FINDINGS if job.monitor.fault else status_of([], job.is_complete)


def _failure(job: Job) -> str | None:
    return f"{type(job.failure).__name__}: {job.failure}" if job.failure else None


def _never_reached(step: int, seen: int) -> str:
    if seen:
        return f"nothing was recorded: the script ended after {count(seen, 'step')}, before step {step:,}."
    return (
        "nothing was recorded: the script called no module that has weights. For plain functions, or for "
        "processes that the script starts itself, put `with ax.record()` around the code."
    )


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect at the level of the process too, for C libraries and child processes."""
    sys.stdout.flush()
    original = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
