"""Turns the sites that a search has found into code to paste, and into what `Repair.apply` enters."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from ..model.repair import Errors, Patch, Result
from ..rerun.plan import SitePlan, applied_by_line
from ..rerun.sites import Locator
from ..runtime.program.program import Program
from .batches import Batches
from .patch_targets import PatchTargets, Reached, Survey, is_whole


class PatchBuilder:
    """Fills in the `patches` and `code` of a result. It keeps no tensor of the search alive."""

    def __init__(self, result: Result, reached: Reached, owners: PatchTargets, locator: Locator) -> None:
        self._result, self._reached, self.owners, self._locator = result, reached, owners, locator

    def write_and_run(self, batches: Batches, write_code: Callable[[list[Patch]], str]) -> Errors:
        """There is some code even if the runs are used up."""
        result, owners, recording = self._result, self.owners, batches.reruns[0].recording
        counted = [owner for owner, sites in self._reached.items() if not is_whole(owner, sites, recording)]
        survey = Survey(self._locator, result.sites, owners)

        def write() -> None:
            result.patches = [owners.patch(o, at, survey if o in counted else None) for o, at in self._reached.items()]
            result.code = write_code(result.patches)
            result.uncounted = sorted({name for _, name in survey.uncounted})

        try:
            if counted:
                with owners.changed(counted, partial(survey.wrap, counted)) as wrapped:
                    batches.errors("numbering the calls", lambda: survey, lambda p: owners.tracking(wrapped(p)))
        finally:
            write()
        errors = self._tried(batches)
        if result.uncounted and not errors.meets(result.bounds):
            survey.counts_in_loops = True
            write()
            return self._tried(batches)
        return errors

    def _tried(self, batches: Batches) -> Errors:
        with self._pasted() as pasted:
            return batches.errors("the code to paste", change=pasted)

    def applied(self) -> AbstractContextManager[Any]:
        """Pasted code costs least and compiles, but only lines find the right calls on any path."""
        result = self._result
        is_confirmed = result.code_errors is not None and result.code_errors.meets(result.bounds)
        is_counted = any(numbers is not None for patch in result.patches for _, numbers in patch.calls)
        has_holders = all(owner.holder is not None for owner in self._reached)
        if not result.sites or (is_confirmed and has_holders and not (is_counted or result.uncounted)):
            return self._pasted()
        return applied_by_line(SitePlan(self._locator, result.sites))

    def _pasted(self) -> AbstractContextManager[Callable[[Program], Program]]:
        return self.owners.changed(self._reached, partial(exec, compile(self._result.code, "<repair>", "exec")))
