"""`Capture.repair`, and what it gives."""

from __future__ import annotations

import ast
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from .. import progress
from ..errors import NoRoom
from ..model.recording import Recording
from ..model.repair import Result, SavedRepair
from ..view import display, pasted, repair_display
from ..view import repair as view
from .batches import batches_of
from .captured import Captured


class Repair:
    """The call sites to keep in float32. Made by `Capture.repair`.

    Attributes:
        ok: the code, with `sites` in float32, was run and was within tolerance.
        sites: each has `module`, `call`, `file` and `line`. Empty if nothing is wrong, or nothing helps.
        rel_error, grad_error: the relative L2 distance from float32 after the repair, of all outputs
            and of all gradients. `grad_error` is None where there are none.
        minimal: each site was left out in turn, and was needed.
        runs: how often the code ran.
        code: source that makes the repair with torch alone. It calls the captured module `model`, unless that name
            means another module to you, or the module is an attribute such as `trainer.net`; see `code_for`.
        patch: a unified diff of your own source that makes the repair, and has been run; or None.
        alternatives: simpler cures that were tried, each with `change`, `ok`, `rel_error`, `grad_error`.
        notes: all that must be said about it, the verdict first.
    """

    def __init__(
        self, saved: SavedRepair, recording: Recording, applier: Callable[[], AbstractContextManager[Any]] | None
    ) -> None:
        self.ok = saved.ok
        self.sites = list(saved.sites)
        self.rel_error = saved.rel_error
        self.grad_error = saved.grad_error
        self.minimal = saved.minimal
        self.runs = saved.runs
        self.code = saved.code
        self.patch = saved.patch
        self.alternatives = list(saved.alternatives)
        self.notes = list(saved.notes)
        self._blocks = repair_display.blocks(saved, recording)
        self._for_terminal = display.as_text(repair_display.blocks_for_the_command(saved, recording))
        self._pieces = saved.pieces
        self._applier = applier

    def code_for(self, name: str) -> str:
        """`code`, for a model or function that you call `name`, such as "net" or "self.model.encoder"."""
        if not isinstance(name, str):
            raise TypeError(f"code_for() takes the model's name as a string, not {type(name).__name__}.")
        try:
            body = ast.parse(name.strip(), mode="eval").body
        except (SyntaxError, ValueError):
            body = None
        if not isinstance(body, (ast.Name, ast.Attribute, ast.Subscript)):
            raise ValueError(f"{name!r} does not name a variable. Give a name such as 'net' or 'self.model'.")
        return ast.unparse(body).join(self._pieces)

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Within the block, the captured model or function runs repaired, on any inputs.

        Open your autocast region as usual. Keep backward in the block too, if it recomputes.
        """
        if self._applier is None:
            raise RuntimeError("apply() needs the captured code, and this repair was kept without it. Paste `code`.")
        with self._applier():
            yield

    def __repr__(self) -> str:
        return display.as_text(self._blocks)

    def _repr_html_(self) -> str:
        return display.as_html(self._blocks)


def repair(
    run: Captured,
    tolerance: float | None,
    grad_tolerance: float | None,
    max_runs: int | None,
    inputs: Iterable[Any] | None,
    margin: float,
) -> Repair:
    for name, bound in (("tolerance", tolerance), ("grad_tolerance", grad_tolerance)):
        if bound is not None and not (_is_number(bound) and 0 < bound < math.inf):
            raise ValueError(f"{name}= bounds a relative error, so it must be a positive number, not {bound!r}.")
    if max_runs is not None and not (isinstance(max_runs, numbers.Integral) and max_runs >= 2):
        raise ValueError(f"max_runs= must be a whole number, at least 2, not {max_runs!r}.")
    if not (_is_number(margin) and 1 <= margin < math.inf):
        raise ValueError(f"margin= is how many times as large values may grow, so at least 1, not {margin!r}.")
    recording = run.recording
    is_default = margin == 1 and all(given is None for given in (tolerance, grad_tolerance, max_runs, inputs))
    if recording.repair and not run.program and is_default:
        return Repair(recording.repair, recording, None)
    program = run.runnable("repair()")

    from ..diagnose.fitting import fitted
    from ..diagnose.patch_names import UsersNames
    from ..diagnose.repair_search import Goal, RepairSearch
    from ..fixes.sites import patch_for

    batches = batches_of(run, inputs, "repair()")
    if max_runs and len(batches) > 1 and max_runs < 4 * len(batches):
        raise ValueError(f"max_runs= counts the runs of all batches, so give at least {4 * len(batches)}.")
    goal = Goal(tolerance, grad_tolerance, float(margin), max_runs and int(max_runs))
    with progress.shown("Repairing") as report:
        write_code = partial(pasted.source, recording=recording)
        try:
            result, patch_builder = fitted(
                lambda: RepairSearch(batches, goal, report).run(write_code, patch_for), batches
            )
        except NoRoom as shortage:
            pieces = ("# Nothing to change: no repair was found.\n",)
            return Repair(
                SavedRepair(False, [f"Not repaired. {shortage}"], math.nan, pieces=pieces), recording, nullcontext
            )
    saved = recording.repair = _saved(result, recording)
    patches = [patch for patch in result.patches if patch.method or not program.is_taped]
    if len(patches) < len(result.patches):
        how = "Apply `patch`" if saved.patch else "Call .float() on their operands, in a region with autocast off"
        saved.notes.append(f"Some of these calls are in the loop itself, where `code` cannot reach them. {how}.")
        saved.pieces = ("# These calls are in the loop itself, so its own lines must change.\n",)
    if patches:
        names = UsersNames(program)
        subject = patch_builder.owners.subject(patches)
        variables = {patch.variable: patch_builder.owners.variables[patch.variable] for patch in patches}
        needed = names.needed(variables)
        saved.variable = needed[subject].name if subject in needed else subject
        saved.pieces = pasted.pieces(patches, recording, subject, needed)
        own_code = pasted.source(patches, recording, needed | names.shown(variables))
        saved.own_code = "" if own_code == saved.code else own_code
    return Repair(saved, recording, patch_builder.applied)


def _is_number(given: object) -> bool:
    return isinstance(given, numbers.Real) and not isinstance(given, bool)


def _saved(result: Result, recording: Recording) -> SavedRepair:
    ok = result.ending in ("healthy", "repaired")
    return SavedRepair(
        ok,
        notes=[view.headline(result), *view.notes(result, recording)],
        rel_error=result.after.rel_error,
        grad_error=result.after.grad_error,
        sites=result.sites,
        minimal=result.minimal and ok,
        runs=result.runs,
        alternatives=result.alternatives,
        patch=result.diff,
        pieces=(f"# Nothing to change: {'all is well' if ok else 'no repair was found'}.\n",),
    )
