"""Measures what precision costs: a taped mixed run, a float32 run beside it, and a sweep back over the tape."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from .. import progress
from ..analysis import accuracy as analysis
from ..analysis import verdict
from ..analysis.coarseness import limits_of_reference
from ..errors import NoRoom
from ..model.accuracy import Accuracy, CallSite, GradientError, SiteError
from ..model.dtypes import is_float, name_of
from ..model.finding import Trial
from ..model.recording import Recording
from ..rerun.tape import CallTape
from ..rerun.upcast import narrowest
from ..rerun.widening import AllInFloat32
from ..runtime.program.program import Program
from ..runtime.stats.distance import squares
from .gradients import GradientRange, gradient_errors, scale_range
from .reference_run import ReferenceRun
from .reruns import Reruns, as_comparable
from .results import fault_of
from .shares import Sweep, output_errors

_MOST_CONFIRMED = 3
_ENOUGH_EXPLAINED = 0.9  # Of the error, by the shares that have been confirmed.


def measure(program: Program, recording: Recording, is_checked: bool = False) -> Accuracy:
    """All that `Capture.accuracy` shows, kept in the recording. The code runs twice, or more if figures are in doubt.

    `is_checked`: the caller has already seen that the step repeats.
    """
    if recording.accuracy is None:
        with progress.shown("Measuring accuracy") as report:
            reruns = Reruns(as_comparable(program, recording), recording, report, compares_changes=False)
            measurement = Measurement(reruns, is_checked=is_checked)
            measurement.confirm_doubtful_shares()
        recording.accuracy = measurement.accuracy
    return recording.accuracy


class Measurement:
    """Making it measures each call of the program, with some sites in float32, and fills in `accuracy`.

    - `dtype_from` leads from a site to the one that decides its dtype.
    - `weighs_noise`: the judge may run the code again, to tell which results are zero but for rounding.
    """

    def __init__(
        self,
        reruns: Reruns,
        float32_sites: Sequence[CallSite] = (),
        is_checked: bool = True,
        weighs_noise: bool = True,
    ) -> None:
        self._reruns = reruns
        self._recording = reruns.recording
        self.accuracy = Accuracy()

        tape = CallTape(reruns.locator)
        self.mixed = reruns.run("running in mixed precision", reruns.plan(float32_sites), watcher=tape)
        self.dtype_from = tape.dtype_from
        self._list_sites(tape)

        watcher = ReferenceRun(tape, reruns.masks)
        self.reference = reruns.run("running in float32", reruns.plan(default=AllInFloat32()), watcher=watcher)
        watcher.read()
        if not is_checked:
            reruns.check_repeats(self.reference, self.mixed)
        reruns.reference = self.reference
        if not float32_sites:
            reruns.keep(self.reference, self.mixed)
        is_mixed_sound = not fault_of(self.mixed)
        self._compare_sites(watcher)
        trial = reruns.judge.trial(self.mixed) if weighs_noise else reruns.judge.glance(self.mixed)
        self._compare_results(watcher, trial)

        reruns.announce("repeating each call in float32")
        sweep = Sweep(tape, self.mixed.draws, reruns.masks, reruns.program.room.computes_on_host)
        self._errors = {}
        if 0 < (self.accuracy.rel_error or 0) < math.inf:
            self._errors = output_errors(self.mixed, self.reference, reruns.masks, _outputs_to_explain(trial))
        with reruns.program.isolated():  # Under imitated rules, the calls may name a device that is not there.
            sweep.run(self._errors)
        self._take_shares(sweep)

        onward = None
        if not self.mixed.exception and not self.reference.exception:
            self.accuracy.parted_at, onward = analysis.parting(tape.path, watcher.path)
        self.deciders = analysis.deciders(self.accuracy, tape.path, watcher.choices)
        exception = self.mixed.exception
        self._facts = analysis.AccuracyFacts(
            mixed_fault=f"raises {type(exception).__name__}" if exception else None,
            reference_fault=fault_of(self.reference),
            is_mixed_sound=is_mixed_sound,
            onward=onward,
            choice=next(iter(watcher.choices.items()), None),
            unrepeated=list(reversed(sweep.unrepeated)),
            leak=self.reference.leak,
            left_narrow=self.reference.left_narrow,
            has_only_noise=bool(self.accuracy.gradients) and self.accuracy.grad_error is None,
            scales_own_loss=self.reference.ran_own_backward,
        )

    def confirm_doubtful_shares(self) -> None:
        """Where first-order shares are in doubt, as for a gross error, measure the largest. Then write the notes."""
        if self._errors and not analysis.is_trusted(self.accuracy):
            explained = 0.0
            for suspect in analysis.suspects(self.accuracy, self.deciders)[:_MOST_CONFIRMED]:
                share = self._share_removed_by(suspect.site)
                if share is None:
                    continue
                suspect.share = share
                suspect.confirmed = True
                explained += share
                if explained > _ENOUGH_EXPLAINED:
                    break
        self.accuracy.notes = analysis.notes(self.accuracy, self._recording, self._facts)
        self.accuracy.notes += [f"Not measured: {s[0].lower()}{s[1:]}" for s in limits_of_reference(self._recording)]
        if self._recording.fused_dropout:
            self.accuracy.notes.append(
                "Dropout in attention and RNNs was off in both runs, because fused kernels draw other masks in float32."
            )

    def _share_removed_by(self, site: CallSite) -> float | None:
        """Run the code with one site in float32, and give the share of the error that goes. None if that fails."""
        reruns = self._reruns
        plan = reruns.plan([site])
        plan.concedes = True
        try:
            run = reruns.run(f"trying {analysis.describe(site, self._recording)} in float32", plan, backward=False)
        except NoRoom:  # The estimate stands, and the notes say that it is one.
            return None
        if run.exception or any(found.mismatch for found in reruns.judge.glance(run).of_kind("output")):
            return None
        left = output_errors(run, self.reference, reruns.masks, self._errors)
        if left.keys() != self._errors.keys():
            return None
        remains = sum((left[name] * error).sum().item() for name, error in self._errors.items())
        return 1 - remains / sum(map(squares, self._errors.values()))

    def _list_sites(self, tape: CallTape) -> None:
        results: dict[CallSite, list[list[torch.Tensor]]] = defaultdict(list)
        for entry in tape.entries.values():
            results[entry.site].append([held.tensor for held in entry.results.values()])
        dtypes = {site: narrowest([t for call in calls for t in call]) for site, calls in results.items()}
        nodes = analysis.nodes_by_site(self._recording, dtypes.keys())
        optimizing = analysis.optimizer_sites(self._recording)
        self.accuracy.sites = [
            SiteError(site, tuple(nodes[site]), name_of(dtype), len(results[site]))
            for site, dtype in dtypes.items()
            if dtype is not None and (nodes[site] or site not in optimizing)
        ]

    def _compare_sites(self, watcher: ReferenceRun) -> None:
        for found in self.accuracy.sites:
            if found.site in watcher.accumulated:
                found.rel_error = watcher.accumulated[found.site].relative
            if found.site in watcher.largest:
                found.max_abs = watcher.largest[found.site]
                limit = torch.finfo(getattr(torch, found.dtype)).max
                found.headroom = limit / found.max_abs if found.max_abs else math.inf
            if found.site in watcher.gradients and not self._recording.made_up_loss:
                gradient = watcher.gradients[found.site]
                found.grad_max_abs, found.grad_flushed = gradient.max_abs, gradient.flushed

    def _compare_results(self, watcher: ReferenceRun, trial: Trial) -> None:
        mixed, reference, accuracy = self.mixed, self.reference, self.accuracy
        if mixed.outputs and reference.outputs:
            accuracy.rel_error = trial.worst_output.error if trial.worst_output else 0.0
        if reference.exception or not reference.gradients:
            return
        scale = 1.0 if reference.ran_own_backward else self._reruns.program.settings.loss_scale
        in_half, has_only_noise = analysis.names_in_half(self._recording), verdict.has_only_noise(trial)
        if not mixed.exception:
            noise = {found.name for found in trial.of_kind("gradient") if found.is_noise}
            accuracy.gradients, accuracy.grad_error = gradient_errors(
                mixed.gradients, reference.gradients, in_half, scale, noise
            )
            if has_only_noise:
                accuracy.gradients = [GradientError(g.name, g.norm, math.nan, True, 0.0) for g in accuracy.gradients]
                accuracy.grad_error = None
        mixed.gradients.clear()
        if not (self._recording.made_up_loss or has_only_noise):
            ranges = list(watcher.gradients.values())
            for name in in_half.intersection(reference.gradients) - {g.name for g in accuracy.gradients if g.near_zero}:
                ranges.append(GradientRange())
                ranges[-1].add(reference.gradients[name], scale)
            accuracy.loss_scales = scale_range(ranges, scale)

    def _take_shares(self, sweep: Sweep) -> None:
        has_shares = bool(self._errors) or self.accuracy.rel_error == 0
        for found in self.accuracy.sites:
            if found.site in sweep.local:
                found.local_error = sweep.local[found.site].relative
            elif found.site not in self.dtype_from:
                found.local_error = 0.0
            if has_shares and found.site not in sweep.unrepeated:
                share = sweep.shares.get(found.site, 0.0)
                found.share = share if math.isfinite(share) else None
        if self._errors:
            self.accuracy.share_sum = sum(found.share or 0.0 for found in self.accuracy.sites)


def _outputs_to_explain(trial: Trial) -> list[str]:
    """The worst output if it is off, so that a large healthy one does not drown it. Otherwise all of them."""
    off = [found for found in trial.off if found.kind == "output" and is_float(trial.dtypes.get(found.name, ""))]
    if off:
        return [max(off, key=lambda found: found.excess).name]
    return [found.name for found in trial.of_kind("output")]
