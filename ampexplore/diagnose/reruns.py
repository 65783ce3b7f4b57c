"""Runs a program under plans beside its float32 run, which diagnosis, measurement and repair share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from ..analysis import verdict
from ..analysis.checks import updates
from ..analysis.checks.facts import Facts, makes_choice
from ..analysis.coarseness import judged_as
from ..analysis.decisions import can_flip, decisions_in
from ..analysis.masks import Masks
from ..errors import DoesNotRepeat, NoRoom
from ..model.accuracy import CallSite
from ..model.deviation import Deviation
from ..model.finding import Culprit, Trial
from ..model.graph import Node
from ..model.recording import Recording
from ..model.thresholds import THRESHOLDS
from ..recorder.eager.repetition import gives_captured_outputs, other_output, record_again
from ..rerun.decisions import DecidingAlike, Decisions
from ..rerun.jitter import Jittered
from ..rerun.loss_scale import with_scale
from ..rerun.plan import SitePlan
from ..rerun.rerun import Rerun, rerun
from ..rerun.sites import Locator
from ..rerun.trial_plan import TrialPlan
from ..rerun.widening import AllInFloat32
from ..runtime.emulation import fused_dropout
from ..runtime.internals.storage import is_dense
from ..runtime.memory import host
from ..runtime.program.program import Program
from ..runtime.stats.distance import plain, total_norm
from .bisection import Bisection
from .judge import Judge
from .refusals import look_for_refusals
from .results import fault_of

_MOST_KEPT_BYTES = 2**30
_MOST_DECISION_BYTES = 2**25
_MODEST_SCALE = 64.0


class Reruns:
    """Makes the further runs of one captured step, and has them judged against its float32 run.

    `mixed` (the `program` under no plan) and `reference` (all in float32) run when they are first read. The `program`
    is usually not quite the captured one: see `as_comparable`.

    - `announce` is told of each run before it starts, and may raise to end a search.
    - `compares_changes`: the changes of stored tensors are among the results.
    - `dtype`: the format by which runs are judged.
    """

    def __init__(
        self, program: Program, recording: Recording, announce: Callable[[str], None], compares_changes: bool = True
    ) -> None:
        self.program = program
        self.recording = recording
        self.announce = announce
        self.locator = Locator(program)
        self.masks = Masks(recording)
        self.dtype = judged_as(recording)
        self._compares_changes = compares_changes

    def run(self, doing: str, plan: SitePlan | None = None, program: Program | None = None, **options: Any) -> Rerun:
        """Run the code once, under a `plan` or none. `doing` says what for, and `options` are those of `rerun`.

        Raises `StartOver` if the code refused float32, and a way past that has been found.
        """
        self.announce(doing)
        program = program or self.program
        run = rerun(program, self.recording, plan, **options)
        is_in_float32 = plan and plan.default and plan.default.dtype is torch.float32
        if is_in_float32 and not program.refusals.are_known:
            look_for_refusals(program, self.recording, run)
        return run

    def plan(self, float32_sites: Iterable[CallSite] = (), default: AllInFloat32 | None = None) -> SitePlan:
        return SitePlan(self.locator, float32_sites, default)

    @cached_property
    def mixed(self) -> Rerun:
        return self.run("running in mixed precision")

    @cached_property
    def reference(self) -> Rerun:
        """The run in float32. That of an earlier analysis serves, if the mixed run still gives what it gave then.

        State in Python can change with no sign in the weights, so nothing less would show that it still holds.
        """
        if self.program.history.float32_run:
            digest, run, devices = self.program.history.float32_run
            if digest == _digest(self.mixed):
                return replace(run) if self.program.room.stores_on_host else _brought_back(run, devices)
        # Where they are small, to keep the decisions now may spare a run.
        nbytes = sum(node.inputs[0].nbytes or 0 for node in self._deciding)
        decisions = Decisions() if 0 < nbytes < _MOST_DECISION_BYTES else None
        return self.run("running in float32", self.plan(default=AllInFloat32()), decisions=decisions)

    @cached_property
    def judge(self) -> Judge:
        changes = self.reference.changes if self._compares_changes else {}
        unjudged = updates.unjudged_changes(Facts(self.recording), changes)
        changes = {name: change for name, change in changes.items() if name not in unjudged}
        return Judge(replace(self.reference, changes=changes), self.dtype, self.masks, self._jittered)

    def beside(self, reference: Rerun, program: Program | None = None, dtype: str | None = None) -> Reruns:
        """Reruns with a new judge: against a float32 run of edited code or another `program`, or in another format."""
        other = Reruns(program or self.program, self.recording, self.announce, self._compares_changes)
        other.reference = reference
        other.dtype = dtype or self.dtype
        return other

    def trial(
        self,
        doing: str,
        plan: Callable[[], SitePlan | None] = lambda: None,
        program: Program | None = None,
        run: Rerun | None = None,
    ) -> Trial:
        """Run the code under a new `plan`, and judge it. Give the `run` if it has been made already."""
        judge = self.judge
        run = run or self.run(doing, plan(), program)
        if not self._deciding:
            return judge.trial(run)
        deciding_alike = partial(self.deciding_alike, doing, plan, program)
        return judge.trial(run, deciding_alike, can_flip=any(map(can_flip, self._deciding)))

    def deciding_alike(self, doing: str, plan: Callable[[], SitePlan | None], program: Program | None = None) -> Rerun:
        """Run the code with the close decisions of the float32 run."""
        alike = DecidingAlike(self._decisions, THRESHOLDS[self.dtype].roundoff)
        return self.run(f"{doing}, with float32's close decisions", plan(), program, decisions=alike)

    def culprit(self, before: Trial, float32_sites: Sequence[CallSite] = ()) -> Culprit:
        """Search for the lines that have spoilt the run `before`, in which `float32_sites` were in float32."""
        facts = Facts(self.recording)
        recorded_sites = {CallSite.of(node.call) for node in facts.nodes}

        def judged(plan: TrialPlan) -> Trial:
            """A search makes many runs, so each is judged by the spreads and flips that are known by now."""
            plan.widen(float32_sites)
            plan.recorded_sites = recorded_sites
            doing = f"trying {len(plan.sites)} call sites in float32"
            # Decisions that flip by chance would hide which lines help.
            run = self.deciding_alike(doing, lambda: plan) if self.judge.has_flips else self.run(doing, plan)
            return facts.without_excused_overflow(self.judge.glance(run))

        return Bisection(facts, self.locator, before, judged).culprit()

    @cached_property
    def _deciding(self) -> list[Node]:
        return decisions_in(self.recording)

    @cached_property
    def _decisions(self) -> Decisions:
        decisions = self.reference.decisions
        if decisions is None:
            decisions = Decisions()
            self.run("noting float32's decisions", self.plan(default=AllInFloat32()), decisions=decisions)
        return decisions

    def _jittered(self, roundoff: float, seed: int) -> Rerun:
        jittered = Jittered(self.program.names, roundoff, seed)
        # A decision that the jitter flips would widen the spread of all results, and flips are measured apart.
        # Those of a ReLU do little, and are not worth a run of their own.
        decides_alike = self.reference.decisions is not None or any(map(makes_choice, self._deciding))
        alike = DecidingAlike(self._decisions, roundoff) if decides_alike else None
        return self.run("measuring what one rounding does", self.plan(default=jittered), decisions=alike)

    def check_repeats(self, reference: Rerun, mixed: Rerun) -> None:
        """Raise `DoesNotRepeat` unless both are runs of the captured step. Call it before concluding from them.

        1. If `mixed` is a rerun that has the capture's outputs and is close to float32, that is enough. It costs no
           run, or one forward if `mixed` lacks the capture's fused dropout.
        2. Otherwise the step is recorded again, and both that and `mixed` are compared with the capture.
        3. If `mixed` is sound, but gravely off or beside a float32 run that has raised, float32 runs a second time.
        """
        recording, program = self.recording, self.program
        judge = Judge(replace(reference, changes={}), self.dtype, self.masks)
        trial = judge.glance(mixed)
        grave = [found for found in trial.off if found.is_grave and found.kind in ("output", "gradients")]
        is_close = trial.sound and not grave and not reference.exception
        if mixed.is_rerun and is_close and gives_captured_outputs(program, self._with_all_dropout(mixed).outputs):
            return

        noise = self._noise_between_runs(trial)
        self.announce("checking that the step repeats")
        record_again(program, recording, noise=noise)
        # What changes only every few calls, as gradient accumulation does, may have struck one of the two alone.
        if not recording.stages["eager"].failure:
            if mixed.exception:
                raise DoesNotRepeat(f"Run again, the code raises {type(mixed.exception).__name__}.")
            if not recording.fused_dropout and (name := other_output(program, mixed.outputs, noise)):
                raise DoesNotRepeat(f"In one of two further runs, `{name}` differs from the capture's.")
        if trial.sound and not is_close:
            self._check_float32_repeats(judge, grave)

    def _noise_between_runs(self, mixed: Trial) -> float:
        """How far two runs of one step may be apart: a harmless error, or half of the mixed run's own."""
        harmless = THRESHOLDS[self.dtype].harmless
        if mixed.output_error is None or not math.isfinite(mixed.output_error):
            return harmless
        return max(harmless, mixed.output_error / 2)

    def _check_float32_repeats(self, judge: Judge, grave: list[Deviation]) -> None:
        """Raise `DoesNotRepeat` if a second float32 run ends otherwise, or has a `grave` deviation as well."""
        second = self.run("checking that the float32 run repeats", self.plan(default=AllInFloat32()))
        has_other_ending = (fault_of(second) is None) != (fault_of(judge.reference) is None)
        trial = judge.glance(second)
        is_as_far = any(not verdict.is_mended(found, trial.deviation_like(found)) for found in grave)
        if has_other_ending or is_as_far:
            raise DoesNotRepeat("Two runs in float32 differ from each other.")

    def _with_all_dropout(self, mixed: Rerun) -> Rerun:
        if not self.recording.fused_dropout:
            return mixed
        as_captured = replace(self.program, region=nullcontext)
        return self.run("checking that the step repeats", program=as_captured, backward=False)

    def keep(self, reference: Rerun, mixed: Rerun) -> None:
        """Keep the float32 run on the host, for as long as the program lives."""
        tensors = [*reference.outputs.values(), *reference.gradients.values()]
        fits = all(map(is_dense, tensors)) and sum(tensor.nbytes for tensor in tensors) <= _MOST_KEPT_BYTES
        if fits and not reference.exception and (digest := _digest(mixed)):
            with suppress(NoRoom):
                self.program.history.float32_run = digest, on_host(reference), [tensor.device for tensor in tensors]


def as_comparable(program: Program, recording: Recording) -> Program:
    """The program as it is compared with its float32 run, without what would count as error and is none.

    It differs from the captured program in up to three ways:

    - Fused dropout is switched off, since its draws cannot be repeated in another dtype.
    - Where forward has overflowed and a scaler has skipped the step, its scale is lowered to `_MODEST_SCALE`. It may
      be one that the scaler would soon give up, under which no fix looks like one.
    - A made-up loss with no scale is given one. It is a mean, whose gradients would underflow float16 through no
      fault of the user's.
    """
    if recording.fused_dropout:
        program = replace(program, region=fused_dropout.switched_off)
    settings = program.settings
    skipped = [step.scale for step in recording.scaler_steps if step.skipped]
    spoilt = (recording.by_id[node_id] for node_id, kind in recording.evidence.specials.items() if kind != "-inf")
    if skipped and skipped[0] > _MODEST_SCALE and any(node.call.phase == "forward" for node in spoilt):
        program = with_scale(program, _MODEST_SCALE)
    if not recording.made_up_loss or settings.loss_scale != 1:
        return program
    return replace(program, settings=replace(settings, loss_scale=_scale_for_mean(recording)))


def _scale_for_mean(recording: Recording) -> float:
    """A power of two that undoes most of the made-up loss's division by its count of elements."""
    read = (value for node in recording.stages["eager"].nodes for value in node.inputs)
    count = next((value.numel for value in read if value.role == "gradient"), None) or 1
    return 2.0 ** int(0.75 * math.log2(count))


def _digest(run: Rerun) -> object:
    """What tells one run from another. None if it ends in NaN or raises, as such runs all look alike."""
    if fault_of(run):
        return None
    outputs = (plain(tensor).cpu().double().numpy().tobytes() for tensor in run.outputs.values())
    return tuple(map(hash, outputs)), f"{total_norm(run.gradients):.4g}"  # Backward need not repeat bit for bit.


def on_host(run: Rerun) -> Rerun:
    """The run with its tensors on the host. Outputs are copied, since one may be a buffer that is written later."""
    outputs = {name: tensor.clone() if tensor.is_cpu else host.stored(tensor) for name, tensor in run.outputs.items()}
    gradients = {name: host.stored(tensor) for name, tensor in run.gradients.items()}
    host.wait_for_copies()
    return replace(run, outputs=outputs, gradients=gradients, returned=None)


def _brought_back(run: Rerun, devices: list[torch.device]) -> Rerun:
    """The run with its tensors on their `devices`: that of each output, and then that of each gradient."""
    places = iter(devices)

    def moved(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        pairs = zip(tensors.items(), places, strict=False)
        return {name: host.moved(tensor, device) for (name, tensor), device in pairs}

    return replace(run, outputs=moved(run.outputs), gradients=moved(run.gradients))
