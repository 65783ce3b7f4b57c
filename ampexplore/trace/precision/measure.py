"""Measures what precision costs: a taped mixed run, a float32 run beside it, and a sweep back over the tape."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from ... import progress
from ...analysis import accuracy as analysis
from ...model.accuracy import Accuracy, CallSite, SiteError
from ...model.dtypes import name_of
from ...model.recording import Recording
from ..emulation import fused_dropout
from ..program.program import Program
from ..replay.interceptors import Pins
from ..replay.rerun import Rerun, rerun
from ..replay.sites import Locator
from ..replay.tape import Tape
from ..replay.upcast import narrowest
from ..stats.distance import is_finite, relative_error, squares
from .gradients import GradientRange, gradient_errors, scale_range
from .reference_run import ReferenceRun
from .shares import Sweep, output_errors

_MOST_CONFIRMED = 3


def measure(program: Program, recording: Recording) -> Accuracy:
    """All that `Capture.accuracy` shows, kept in the recording. The code runs twice, or more if shares are in doubt."""
    if recording.accuracy is None:
        with progress.shown("Measuring accuracy") as report:
            measurement = Measurement(with_fair_scale(program, recording), recording, (), report)
            measurement.confirm_doubtful_shares()
        recording.accuracy = measurement.accuracy
    return recording.accuracy


def with_fair_scale(program: Program, recording: Recording) -> Program:
    """The program as it is compared with its float32 run, without what would count as error and is none.

    A made-up loss is a mean, whose gradients would underflow float16 through no fault of the user's.
    """
    settings = program.settings
    if recording.fused_dropout:
        program = replace(program, region=fused_dropout.switched_off)
    if not recording.made_up_loss or settings.loss_scale != 1:
        return program
    read = (value for node in recording.stages["eager"].nodes for value in node.inputs)
    count = next((value.numel for value in read if value.role == "gradient"), None) or 1
    return replace(program, settings=replace(settings, loss_scale=2.0 ** int(0.75 * math.log2(count))))


def fault_of(reference: Rerun) -> str | None:
    """What is wrong with the float32 run itself, as the end of a sentence."""
    if reference.exception:
        return f"raises {type(reference.exception).__name__}: {reference.exception}"
    for name, tensor in reference.outputs.items():
        # Minus infinity is how code says "masked" or "impossible".
        if not is_finite(tensor) and (tensor.numel() == 1 or not is_finite(tensor.clamp(min=0))):
            return f"has inf or NaN in {name}"
    bad = (name for name, tensor in reference.gradients.items() if not is_finite(tensor))
    return next((f"has inf or NaN in the gradient of {name}" for name in bad), None)


class Measurement:
    """Of the program with `pins` in float32. `pin_for` is the tape's."""

    def __init__(
        self, program: Program, recording: Recording, pins: Iterable[CallSite], report: Callable[[str], None]
    ) -> None:
        self._program, self._recording, self._report = program, recording, report
        self.accuracy = Accuracy()
        tape = Tape(Locator(program), pins)
        report("running in mixed precision")
        self.mixed = rerun(program, recording, tape)
        self.pin_for = tape.pin_for
        self._list_sites(tape)
        report("running in float32")
        follower = ReferenceRun(tape)
        self.reference = rerun(program, recording, follower)
        self._compare_sites(follower)
        self._compare_results(follower)
        report("repeating each call in float32")
        sweep = Sweep(tape, self.mixed.draws)
        self._errors = {}
        if 0 < (self.accuracy.rel_error or 0) < math.inf:
            self._errors = output_errors(self.mixed.outputs, self.reference.outputs)
        with program.isolated():  # Under imitated rules, the calls may name a device that is not there.
            sweep.run(self.mixed.outputs, self._errors)
        self._take_shares(sweep)
        if not self.mixed.exception and not self.reference.exception:
            self.accuracy.parted_at, onward = analysis.parting(tape.path.sites, follower.path.sites)
        else:
            onward = None
        self.deciders = analysis.deciders(self.accuracy, tape.path.sites, follower.choices)
        exception = self.mixed.exception
        self._facts = analysis.Facts(
            mixed_fault=f"raises {type(exception).__name__}" if exception else None,
            reference_fault=fault_of(self.reference),
            onward=onward,
            choice=next(iter(follower.choices.items()), None),
            unrepeated=list(reversed(sweep.unrepeated)),
            leak=follower.leak,
            scales_own_loss=self.reference.ran_own_backward,
        )

    def confirm_doubtful_shares(self) -> None:
        """First-order shares fail where an error is gross. Then measure what pinning the suspects removes."""
        explained = 0.0
        is_in_doubt = self._errors and not analysis.is_trusted(self.accuracy)
        for suspect in analysis.suspects(self.accuracy, self.deciders)[:_MOST_CONFIRMED] if is_in_doubt else ():
            self._report(f"pinning {suspect.site.call} in {self._recording.place(analysis.line_of(suspect.site))}")
            pinned = rerun(self._program, self._recording, Pins(Locator(self._program), [suspect.site]), False)
            if pinned.exception or relative_error(pinned.outputs, self.reference.outputs) == math.inf:
                continue
            left = output_errors(pinned.outputs, self.reference.outputs)
            if left.keys() == self._errors.keys():
                remains = sum((left[name] * error).sum().item() for name, error in self._errors.items())
                suspect.share = 1 - remains / sum(map(squares, self._errors.values()))
                suspect.confirmed = True
                if (explained := explained + suspect.share) > 0.9:
                    break
        self.accuracy.notes = analysis.notes(self.accuracy, self._recording, self._facts)
        if self._recording.fused_dropout:
            self.accuracy.notes.append(
                "Dropout in attention and RNNs was off in both runs, because fused kernels draw other masks in float32."
            )

    def _list_sites(self, tape: Tape) -> None:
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

    def _compare_sites(self, follower: ReferenceRun) -> None:
        for found in self.accuracy.sites:
            if found.site in follower.accumulated:
                found.rel_error = follower.accumulated[found.site].relative
            if found.site in follower.largest:
                found.max_abs = follower.largest[found.site]
                limit = torch.finfo(getattr(torch, found.dtype)).max
                found.headroom = limit / found.max_abs if found.max_abs else math.inf
            if found.site in follower.gradients and not self._recording.made_up_loss:
                gradient = follower.gradients[found.site]
                found.grad_max_abs, found.grad_flushed = gradient.max_abs, gradient.flushed

    def _compare_results(self, follower: ReferenceRun) -> None:
        mixed, reference, accuracy = self.mixed, self.reference, self.accuracy
        if mixed.outputs and reference.outputs:
            accuracy.rel_error = relative_error(mixed.outputs, reference.outputs)
        if reference.exception or not reference.gradients:
            return
        scale = 1.0 if reference.ran_own_backward else self._program.settings.loss_scale
        in_half = analysis.names_in_half(self._recording)
        if not mixed.exception:
            accuracy.gradients, accuracy.grad_error = gradient_errors(
                mixed.gradients, reference.gradients, in_half, scale
            )
        mixed.gradients.clear()
        if not self._recording.made_up_loss:
            ranges = list(follower.gradients.values())
            for name in in_half.intersection(reference.gradients) - {g.name for g in accuracy.gradients if g.near_zero}:
                ranges.append(GradientRange())
                ranges[-1].add(reference.gradients[name], scale)
            accuracy.loss_scales = scale_range(ranges, scale)

    def _take_shares(self, sweep: Sweep) -> None:
        has_shares = bool(self._errors) or self.accuracy.rel_error == 0
        for found in self.accuracy.sites:
            if found.site in sweep.local:
                found.local_error = sweep.local[found.site].relative
            elif found.site not in self.pin_for:
                found.local_error = 0.0
            if has_shares and found.site not in sweep.unrepeated:
                share = sweep.shares.get(found.site, 0.0)
                found.share = share if math.isfinite(share) else None
        if self._errors:
            self.accuracy.share_sum = sum(found.share or 0.0 for found in self.accuracy.sites)
