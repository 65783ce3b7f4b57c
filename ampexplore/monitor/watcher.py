"""The engine of `watch`: checks every step, and replays the first that goes non-finite."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..analysis import headroom
from ..model.trend import Sample
from ..runtime.internals import frames, ranks
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.program import request
from ..runtime.program.names import Names
from ..runtime.program.program import Program
from ..runtime.program.snapshot import BufferCopies, StepSnapshot
from . import finite_checks
from .finite_checks import all_finite
from .suspects import R, Suspect, cause, went_bad


@dataclass(eq=False)
class Watcher(Generic[R]):
    """`capture` runs a program under a title. `report` is given the first fault, with its run or why it has none."""

    fn: Any
    optimizer: Any
    scaler: Any
    headroom_every: int | None
    capture: Callable[[Program, str], R]
    report: Callable[[Suspect, R | str], None]
    inference: bool = False
    spike: float | None = None

    def __post_init__(self) -> None:
        self._plain = request.plain_callable(self.fn)
        self.title = request.title_of(self._plain)
        self.steps = self.calls_without_gradients = 0
        self._spikes = finite_checks.Spikes(self.spike)
        self._device, self._is_sharded = "cpu", False
        self._modules: list[nn.Module] = []
        self._unnamed: list[nn.Module] = []  # Those that the code reaches through a dict or another object.
        self._leaves: list[torch.Tensor] | None = None
        self._marks: set[tuple[int, ...]] = set()
        self._buffers = BufferCopies()
        self._suspects: list[Suspect] = []
        self.samples: list[Sample] = []
        self.bad_step: int | None = None
        self.has_spiked = False
        self.run: R | None = None
        inner = getattr(self.optimizer, "optimizer", self.optimizer)  # Accelerate and Lightning wrap theirs.
        if hasattr(inner, "_optimizer_step_pre_hooks"):
            weakref.finalize(self, inner.register_step_pre_hook(_settling(weakref.ref(self))).remove)

    @torch._disable_dynamo
    def before(self, args: Args, kwargs: Kwargs) -> StepSnapshot | None:
        self.settle()
        self.calls_without_gradients += not torch.is_grad_enabled()
        if self.bad_step is not None or not (self.inference or torch.is_grad_enabled()):
            return None
        self.steps += 1
        if finite_checks.is_capturing():
            return None
        names = Names(self._plain, args, kwargs)
        self._modules = list(
            dict.fromkeys(part for root in (*names.modules(), *self._unnamed) for part in root.modules())
        )
        if self._leaves is None:
            self._device = request.device_of(names, fake=False)
            self._is_sharded = ranks.is_sharded(names.modules(), self._weights())
            self._marks = self._gradient_marks()
        snapshot = StepSnapshot(self._plain, args, kwargs, self._modules, self._device, self._buffers)
        if self.headroom_every and (self.steps - 1) % self.headroom_every == 0:
            self._sample(snapshot)
        return snapshot

    @torch._disable_dynamo
    def after(self, snapshot: StepSnapshot, output: Any) -> None:
        if self.inference:
            self._leaves = []
            if finite_checks.has_nan_or_overflow(output):
                self._suspect(self.steps - 1, snapshot, "output", 1.0)
                self.settle()
            return
        loss, step = finite_checks.loss_in(output), self.steps - 1
        if self._leaves is None:
            if not self._is_sharded and not self._gradient_marks() <= self._marks:
                raise TypeError(
                    "The watched code calls backward itself, so it would spoil the weights before ax.watch could "
                    "keep them. Watch only the part that computes the loss."
                )
            self._leaves = finite_checks.leaves_behind(loss)
            known = {id(weight) for module in self._modules for weight in module._parameters.values()}
            self._unnamed = finite_checks.owners_of(
                [] if self._is_sharded else [w for w in self._leaves if id(w) not in known]
            )
            self._is_sharded |= ranks.is_sharded(self._unnamed, ())

        def check_gradients(seed: torch.Tensor) -> None:
            gradients = [w.grad for w in self._weights() if w.grad is not None] if self.bad_step is None else []
            if not all_finite(gradients):
                self._suspect(step, snapshot, "gradient", float(ranks.local(seed).detach().abs()))
            elif self.spike and gradients and (scale := float(ranks.local(seed).detach().abs())):
                spike = self._spikes.of("the gradient norm", finite_checks.gradient_norm(gradients) / scale)
                if spike:
                    self._suspect(step, snapshot, "spike", scale, spike)

        if not all_finite([loss]):
            self._suspect(step, snapshot, "loss", math.nan)
            self.settle()
        elif self.spike and (spike := self._spikes.of("the loss", float(ranks.local(loss).detach()))):
            self._suspect(step, snapshot, "spike", math.nan, spike)
            self.settle()
        elif loss.requires_grad:
            finite_checks.after_backward(loss, check_gradients)

    def _weights(self) -> list[torch.Tensor]:
        groups = self.optimizer.param_groups if self.optimizer is not None else ()
        found = [
            *(weight for module in self._modules for weight in module._parameters.values() if weight is not None),
            *(weight for group in groups for weight in group["params"]),
            *(self._leaves or ()),
        ]
        return list({id(weight): weight for weight in found if not nn.parameter.is_lazy(weight)}.values())

    def _gradient_marks(self) -> set[tuple[int, ...]]:
        return {
            (id(weight), id(weight.grad), weight.grad._version) for weight in self._weights() if weight.grad is not None
        }

    def _suspect(self, step: int, snapshot: StepSnapshot, what: str, seed: float, spike: str = "") -> None:
        """This may be within backward, which is no place to run a model. The replay waits for `settle`."""
        scale = float(self.scaler.get_scale()) if self.scaler is not None else None
        if not self._is_sharded:
            snapshot.keep_weights(self._weights())
        seed = seed if 0 < seed < math.inf else scale or 1.0
        self._suspects.append(Suspect(step, snapshot, what, seed, scale, what == "loss", spike))

    def settle(self) -> None:
        if not self._suspects or finite_checks.is_capturing():
            return
        suspects, self._suspects = self._suspects, []
        verdicts = [(suspect, verdict) for suspect in suspects if (verdict := self._examine(suspect)) is not None]
        if verdicts and self.bad_step is None:
            # Several calls can share one backward pass.
            suspect, verdict = max(verdicts, key=lambda pair: not isinstance(pair[1], str) and went_bad(pair[1]))
            self.bad_step, self._buffers = suspect.step, BufferCopies()
            self.has_spiked = bool(suspect.spike)
            self.run = None if isinstance(verdict, str) else verdict
            self.report(suspect, verdict)

    def _examine(self, suspect: Suspect) -> R | str | None:
        """A capture, or the reason for having none. None if the step was no fault of this process."""
        try:
            return self._fault_in(suspect)
        except ranks.NeedsOtherRanks as refusal:
            return None if suspect.may_be_probe else str(refusal)
        except Exception as error:  # Whatever goes wrong here, it must not end the training.
            return None if suspect.may_be_probe else f"{type(error).__name__}: {error}"

    def _fault_in(self, suspect: Suspect) -> R | None:
        unscaled = None
        if suspect.scale and suspect.may_be_probe:
            unscaled = self._replay(suspect.snapshot, suspect.step, suspect.seed / suspect.scale)
            if unscaled.exception or not went_bad(unscaled):
                return None
        run = self._replay(suspect.snapshot, suspect.step, suspect.seed)
        if isinstance(run.exception, torch.OutOfMemoryError) and suspect.beside_its_graph:
            self._suspects.append(replace(suspect, beside_its_graph=False))  # Backward will make room.
            return None
        if unscaled and cause(run) != cause(unscaled):
            unscaled.recording.notes.append("The scaler's scale is left out, as it overflows first and hides this.")
            return unscaled
        if suspect.what == "gradient" and ranks.has_peers() and not went_bad(run):
            return None  # It came from another rank, whose own guard has it.
        return run

    def _replay(self, snapshot: StepSnapshot, step: int, loss_scale: float, loss: Any = finite_checks.loss_in) -> R:
        if self._is_sharded:
            raise ranks.sharded_refusal()
        program = snapshot.program(
            None if self.inference else loss, loss_scale, was_compiled=self._plain is not self.fn
        )
        run = self.capture(program, f"{self.title} at step {step:,}")
        if isinstance(run.exception, ranks.NeedsOtherRanks):
            raise run.exception
        return run

    def _sample(self, snapshot: StepSnapshot) -> None:
        """Forward runs once more, on the side. Hooks would miss what happens within a module, and upset dynamo."""
        if any(isinstance(part, LazyModuleMixin) and part.has_uninitialized_params() for part in self._modules):
            return  # It would draw their weights, and the step itself would not.
        try:
            run = self._replay(snapshot, self.steps - 1, 1.0, loss=lambda _: torch.empty(()))  # It needs no gradient.
        except ranks.NeedsOtherRanks as refusal:
            self.headroom_every = 0
            warn(f"headroom is not sampled. {refusal}")
        else:
            self.samples += headroom.sample(run.recording.stages["eager"], self.steps - 1)
            if self.inference:  # A server runs for ever, and its calls follow no trend.
                tightest = sorted(self.samples, key=lambda sample: -sample.headroom)
                self.samples = sorted({sample.module: sample for sample in tightest}.values())


def warn(message: str) -> None:
    warnings.warn_explicit(f"ampexplore: {message}", RuntimeWarning, *(frames.caller_site() or (__file__, 1)))


def _settling(watcher: weakref.ref[Watcher[Any]]) -> Callable[..., None]:
    @torch._disable_dynamo
    def before_step(*_: Any) -> None:
        if alive := watcher():
            alive.settle()

    return before_step
