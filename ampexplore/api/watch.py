"""`watch`: stays on for a whole run, and captures the first step that goes non-finite."""

from __future__ import annotations

import math
import textwrap
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..analysis import headroom
from ..model.graph import GRADIENT_STORE
from ..trace.internals import frames, ranks
from ..trace.internals.ops import Args, Kwargs
from ..trace.program import request
from ..trace.program.names import Names
from ..trace.program.snapshot import BufferCopies, StepSnapshot
from ..trace.training import finite_checks
from ..view.findings import finding_lines
from ..view.headroom import Plot, plot
from .capture import Capture

if TYPE_CHECKING:
    import pandas as pd


def watch(
    fn: Callable[..., Any],
    *,
    optimizer: torch.optim.Optimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
    headroom_every: int | None = None,
) -> Guard:
    """Wrap the module or function that computes the loss. The training loop calls the result in its place.

    When a loss or a gradient first goes non-finite, that step runs again with the same weights, batch
    and random state, a RuntimeWarning names the cause, and `capture` holds it. Training is not changed.

    Args:
        fn: returns a scalar loss, or something that holds one. It may be compiled. It must not call backward.
        optimizer: adds its parameters to those watched, and has a bad gradient reported before its step.
        scaler: the loop's GradScaler, so that the overflows by which it finds its scale raise no alarm.
        headroom_every: at every so many steps, note how near each module is to overflow.
    """
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(f"fn must be a module or a function, not {fn.__name__ if isinstance(fn, type) else type(fn)}.")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer= must be one torch optimizer, not {type(optimizer).__name__}.")
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise TypeError(f"scaler= must be a GradScaler, not {type(scaler).__name__}.")
    if headroom_every is not None and (type(headroom_every) is not int or headroom_every < 1):
        raise ValueError(f"headroom_every= must be a whole number of steps, 1 or more, not {headroom_every!r}.")
    return Guard(fn, optimizer, scaler, headroom_every)


@dataclass(slots=True)
class _Suspect:
    """A step that went non-finite. `seed` is the gradient that its loss was given, of which `scale` is the scaler's."""

    step: int
    moment: StepSnapshot
    what: str
    seed: float
    scale: float
    beside_its_graph: bool

    @property
    def may_be_probe(self) -> bool:
        return self.what == "gradient" and self.scale > 1


class Guard:
    """Call it as you would the code that it wraps. A step is one such call with gradients on; the first is 0."""

    def __init__(self, fn: Any, optimizer: Any, scaler: Any, headroom_every: int | None) -> None:
        self._fn, self._optimizer, self._scaler, self._headroom_every = fn, optimizer, scaler, headroom_every
        self._plain = request.plain_callable(fn)
        self._steps = 0
        self._device, self._is_sharded = "cpu", False
        self._modules: list[nn.Module] = []
        self._unnamed: list[nn.Module] = []  # Those that the code reaches through a dict or another object.
        self._leaves: list[torch.Tensor] | None = None
        self._marks: set[tuple[int, ...]] = set()
        self._buffers = BufferCopies()
        self._suspects: list[_Suspect] = []
        self._samples: list[headroom.Sample] = []
        self._step: int | None = None
        self._capture: Capture | None = None
        inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap theirs.
        if hasattr(inner, "_optimizer_step_pre_hooks"):
            weakref.finalize(self, inner.register_step_pre_hook(_settling(weakref.ref(self))).remove)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        moment = self._before(args, kwargs)
        output = self._fn(*args, **kwargs)
        if moment:
            self._after(moment, output)
        return output

    @property
    def capture(self) -> Capture | None:
        """The first step that went non-finite, with the weights of that moment, or None."""
        self._settle()
        return self._capture

    @property
    def step(self) -> int | None:
        """The number of that step, or None. It is known even for a sharded model, which has no capture."""
        self._settle()
        return self._step

    def headroom(self) -> pd.DataFrame:
        """One row per sampled step and module: `max_abs`, and `headroom`, the doublings left before overflow."""
        import pandas as pd

        if self._headroom_every is None:
            raise RuntimeError("No headroom was sampled. Ask for it with ax.watch(..., headroom_every=100).")
        return pd.DataFrame(self._samples, columns=list(headroom.Sample._fields))

    def plot(self) -> Plot:
        """Headroom over the steps, one line a module."""
        if self.headroom().empty:
            raise RuntimeError("There is nothing to plot: no sampled step had a float16 or bfloat16 value.")
        return plot(self._samples, self.step)

    def __repr__(self) -> str:
        if (step := self.step) is None:
            return f"Watching {request.title_of(self._plain)}: no fault in {self._steps:,} steps."
        return f"{request.title_of(self._plain)} went non-finite at step {step:,}."

    @torch._disable_dynamo
    def _before(self, args: Args, kwargs: Kwargs) -> StepSnapshot | None:
        self._settle()
        if self._step is not None or not torch.is_grad_enabled():
            return None
        self._steps += 1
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
        moment = StepSnapshot(self._plain, args, kwargs, self._modules, self._device, self._buffers)
        if self._headroom_every and (self._steps - 1) % self._headroom_every == 0:
            self._sample(moment)
        return moment

    @torch._disable_dynamo
    def _after(self, moment: StepSnapshot, output: Any) -> None:
        loss, step = finite_checks.loss_in(output), self._steps - 1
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
            if self._step is None and not finite_checks.all_finite(
                w.grad for w in self._weights() if w.grad is not None
            ):
                self._suspect(step, moment, "gradient", float(ranks.local(seed).detach().abs()))

        if not finite_checks.all_finite([loss]):
            self._suspect(step, moment, "loss", math.nan)
            self._settle()
        elif loss.requires_grad:
            finite_checks.after_backward(loss, check_gradients)

    def _weights(self) -> list[torch.Tensor]:
        groups = self._optimizer.param_groups if self._optimizer is not None else ()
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

    def _suspect(self, step: int, moment: StepSnapshot, what: str, seed: float) -> None:
        """This may be within backward, which is no place to run a model. The replay waits for `_settle`."""
        scale = float(self._scaler.get_scale()) if self._scaler is not None else 1.0
        if not self._is_sharded:
            moment.keep_weights(self._weights())
        seed = seed if 0 < seed < math.inf else scale or 1.0
        self._suspects.append(_Suspect(step, moment, what, seed, scale, beside_its_graph=what == "loss"))

    def _settle(self) -> None:
        if not self._suspects or finite_checks.is_capturing():
            return
        suspects, self._suspects = self._suspects, []
        verdicts = [(suspect, verdict) for suspect in suspects if (verdict := self._examine(suspect)) is not None]
        if verdicts and self._step is None:
            # Several calls can share one backward pass.
            suspect, verdict = max(verdicts, key=lambda pair: isinstance(pair[1], Capture) and _went_bad(pair[1]))
            self._report(suspect, verdict)

    def _examine(self, suspect: _Suspect) -> Capture | str | None:
        """A capture, or the reason for having none. None if the step was no fault of this process."""
        try:
            return self._fault_in(suspect)
        except ranks.NeedsOtherRanks as refusal:
            return None if suspect.may_be_probe else str(refusal)
        except Exception as error:  # Whatever goes wrong here, it must not end the training.
            return None if suspect.may_be_probe else f"{type(error).__name__}: {error}"

    def _fault_in(self, suspect: _Suspect) -> Capture | None:
        unscaled = None
        if suspect.may_be_probe:
            unscaled = self._replay(suspect.moment, suspect.step, suspect.seed / suspect.scale)
            if unscaled.exception or not _went_bad(unscaled):
                return None
        run = self._replay(suspect.moment, suspect.step, suspect.seed)
        if isinstance(run.exception, torch.OutOfMemoryError) and suspect.beside_its_graph:
            self._suspects.append(replace(suspect, beside_its_graph=False))  # Backward will make room.
            return None
        cause = _cause(run)
        if unscaled and cause != _cause(unscaled):
            unscaled._recording.notes.append("The scaler's scale is left out, as it overflows first and hides this.")
            return unscaled
        if suspect.what == "gradient" and ranks.has_peers() and not _went_bad(run):
            return None  # It came from another rank, whose own guard has it.
        return run

    def _replay(self, moment: StepSnapshot, step: int, loss_scale: float, loss: Any = finite_checks.loss_in) -> Capture:
        if self._is_sharded:
            raise ranks.sharded_refusal()
        program = moment.program(loss, loss_scale, was_compiled=self._plain is not self._fn)
        run = Capture._of(program, f"{request.title_of(self._plain)} at step {step:,}")
        if isinstance(run.exception, ranks.NeedsOtherRanks):
            raise run.exception
        return run

    def _report(self, suspect: _Suspect, verdict: Capture | str) -> None:
        self._step, self._buffers = suspect.step, BufferCopies()
        culprit = "the loss" if suspect.what == "loss" else "a gradient"
        lines = [f"ampexplore: {culprit} is inf or NaN at step {suspect.step:,}."]
        if isinstance(verdict, str):
            lines.append(f"The step cannot be replayed. {verdict}")
        else:
            self._capture = verdict
            notes = self._doubts(suspect, verdict)
            verdict._recording.notes += notes
            causes = [finding for finding in verdict.findings[:1] if finding.severity != "note"]
            lines += [*(line for cause in causes for line in finding_lines(verdict._recording, cause)), *notes]
            lines.append("The guard's `capture` holds that step: call its diagnose(), repair() or save().")
        _warn("\n".join([lines[0], *(textwrap.indent(line, "  ") for line in lines[1:])]))

    def _doubts(self, suspect: _Suspect, run: Capture) -> list[str]:
        if not _went_bad(run):
            compiled = " The replay is uncompiled, with other dropout masks: try diagnose(compiled=True)."
            return [
                "The replay of this step stayed finite. The cause may lie outside the watched code, or in state or "
                "kernels that do not repeat." + compiled * run._recording.uses_compile
            ]
        if self._scaler is None and suspect.what == "gradient" and suspect.seed >= 2:
            return [f"The loss was scaled by {suspect.seed:g}. If a GradScaler did that, give it to watch as scaler=."]
        return []

    def _sample(self, moment: StepSnapshot) -> None:
        """Forward runs once more, on the side. Hooks would miss what happens within a module, and upset dynamo."""
        if any(isinstance(part, LazyModuleMixin) and part.has_uninitialized_params() for part in self._modules):
            return  # It would draw their weights, and the step itself would not.
        try:
            run = self._replay(moment, self._steps - 1, 1.0, loss=lambda _: torch.empty(()))  # It needs no gradient.
        except ranks.NeedsOtherRanks as refusal:
            self._headroom_every = 0
            _warn(f"ampexplore: headroom is not sampled. {refusal}")
        else:
            self._samples += headroom.sample(run._recording.stages["eager"], self._steps - 1)


def _warn(message: str) -> None:
    warnings.warn_explicit(message, RuntimeWarning, *(frames.caller_site() or (__file__, 1)))


def _settling(guard: weakref.ref[Guard]) -> Callable[..., None]:
    @torch._disable_dynamo
    def before_step(*_: Any) -> None:
        if alive := guard():
            alive._settle()

    return before_step


def _went_bad(run: Capture) -> bool:
    if run.exception:
        return True
    nodes = run._recording.stages["eager"].nodes
    stored = (value for node in nodes if node.call.name == GRADIENT_STORE for value in node.outputs)
    return any(value.nonfinite for value in stored) or not finite_checks.all_finite([finite_checks.loss_in(run.output)])


def _cause(run: Capture) -> list[tuple[Any, ...]]:
    return [(finding.check, finding.file, finding.line, finding.phase) for finding in run.findings[:1]]
