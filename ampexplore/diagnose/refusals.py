"""Finds out, by running it, which part of the code refuses float32.

Such a part is "conceded": from then on it runs as it was captured, also in the float32 run (`rerun/concessions.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from .. import progress
from ..analysis.checks.errors import is_at_same_place
from ..model.graph import Failure
from ..model.recording import Recording
from ..rerun.concessions import Rehearsal, qualified
from ..rerun.plan import SitePlan
from ..rerun.rerun import Rerun, rerun
from ..rerun.sites import Locator
from ..rerun.widening import AllInFloat32
from ..runtime.program.program import Program
from ..runtime.program.refusals import Part
from .results import failure_of

_MOST_RUNS = 24
_MOST_QUESTIONS = 3  # For one exception, counted back from it.


class StartOver(Exception):
    """The float32 run now gets further than it did, so what was concluded from it is void."""


def look_for_refusals(program: Program, recording: Recording, run: Rerun) -> None:
    """`run` is the first float32 run. If it raised, and conceding some parts takes it further, raise `StartOver`."""
    refusals = program.refusals
    if run.exception and not _is_as_captured(failure_of(run), recording.stages["eager"].failure):
        with progress.shown("Looking for what refuses float32") as report:
            _concede(program, recording, report)
    refusals.are_known = True
    if run.exception and refusals.conceded:
        raise StartOver


def _concede(program: Program, recording: Recording, report: Callable[[str], None]) -> None:
    """Concede one part after another, and keep those that take the run past an exception."""
    refusals = program.refusals
    locator = Locator(program)
    rehearsal = Rehearsal()
    report("noting the dtypes as captured")
    own_failure = failure_of(rerun(program, recording, SitePlan(locator), parts=rehearsal))
    refusals.as_captured = dict(rehearsal.as_captured)
    runs = 0

    def in_float32() -> Rerun:
        nonlocal runs
        runs += 1
        report(f"run {runs}")
        found = rerun(program, recording, SitePlan(locator, default=AllInFloat32()))
        return replace(found, outputs={}, gradients={}, returned=None)

    def past(run: Rerun, part: Part) -> Rerun | None:
        """Concede a part if that takes the float32 run further than `run`, and give that further run."""
        conceded = refusals.conceded
        try:
            refusals.conceded = conceded | {part}
            further = in_float32()
        finally:
            refusals.conceded = conceded
        if _is_stuck(run, further, part):
            return None
        conceded.add(part)
        return further

    run: Rerun | None = in_float32()
    while run and run.exception and not _is_as_captured(failure_of(run), own_failure) and runs < _MOST_RUNS:
        attempts = (past(run, part) for part in _suspects(run, program, recording))
        run = next(filter(None, attempts), None)


def _is_as_captured(failure: Failure | None, own: Failure | None) -> bool:
    return failure is not None and own is not None and is_at_same_place(failure, own)


def _is_stuck(before: Rerun, after: Rerun, conceded: Part) -> bool:
    """Whether the run ends as it did. Another kernel may be called through the same line."""
    is_same = failure_of(before) == failure_of(after)
    return is_same and (conceded.kind == "question" or before.raised_in[:1] == after.raised_in[:1])


def _suspects(run: Rerun, program: Program, recording: Recording) -> Iterator[Part]:
    """The parts that may have made a run raise. Those whose concession leaves the least unmeasured come first."""
    module = next((part for part in run.raised_in if part.kind == "module"), None)
    within = run.raised_in[: run.raised_in.index(module)] if module else run.raised_in
    parts = [*within[:2], *run.questions[::-1][:_MOST_QUESTIONS]]
    if module and not module.name.startswith("torch.") and not _is_most_of_the_code(module, program, recording):
        parts.append(module)
    yield from (part for part in parts if part not in program.refusals.conceded)


def _is_most_of_the_code(part: Part, program: Program, recording: Recording) -> bool:
    """Whether these modules make most of forward's ops. With them left as captured, the run is no reference."""
    paths = [path for module, path in program.names.named_modules() if qualified(type(module)) == part.name]
    if "" in paths:
        return True
    prefixes = tuple(f"{path}." for path in paths)
    ops = [node for node in recording.stages["eager"].nodes if node.call.phase == "forward" and node.kind == "op"]
    return 2 * sum(f"{node.call.module}.".startswith(prefixes) for node in ops) > len(ops)
