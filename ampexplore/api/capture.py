"""`Capture`, and the functions that make or compare them. The work is done below, on a `Captured`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..analysis.diff import StageSide
from ..errors import resting_on_torch
from ..model import file
from ..model.destination import check_destination
from ..model.graph import Stage
from ..view import text, wording
from ..view.findings import Findings, shown
from ..view.saved import saved_table
from . import comparison
from .batches import worst_accuracy
from .captured import Captured, quoted
from .comparison import Comparison
from .decomposition import Decomposition, decompose_call, decompose_node
from .diff import Diff, side
from .outputs import write_report
from .plan import Plan, plan, what_if
from .repair import Repair, repair

# A loaded capture must draw without torch, so all that needs it is imported where it is used.
if TYPE_CHECKING:
    import graphviz
    import pandas as pd
    import torch

    from .widget import Explorer


def capture(
    fn: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    mode: str = "train",
    rules: str | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    loss_scale: float | torch.amp.GradScaler = 1.0,
    autocast: bool = True,
    backward_in_autocast: bool = False,
    fake: bool = False,
    decompositions: Mapping[Any, Callable[..., Any]] | str | None = None,
    dynamic: bool = False,
) -> Capture:
    """Run `fn(*args, **kwargs)` under autocast and record the dtype of every op.

    Tensors, gradients, random state, optimizers and scalers are as before afterwards. If the code
    raises, the capture holds everything up to the failing op.

    Args:
        fn: a module, a function, an autograd Function, an operator, or a compiled one of these.
        args: a tuple of arguments, or one tensor.
        kwargs: any mapping of keyword arguments.
        dtype: autocast's dtype; by default that of the device whose rules apply.
        mode: "train" (forward and backward), "no_grad" or "inference".
        rules: whose cast lists apply: "cuda", "cpu", "xpu" or "mps". By default the inputs' device's.
        loss: from the output to a scalar. By default a scalar output, else its `loss` entry, else
            a made-up mean.
        loss_scale: a number, or a GradScaler.
        autocast: False opens no region, for code that opens its own or has none.
        backward_in_autocast: call backward inside the region.
        fake: shapes and dtypes only: no kernel runs and no weight is allocated.
        decompositions: a table, or "core", for the AOT stages.
        dynamic: trace the compiled stages with symbolic shapes.
    """
    with resting_on_torch("capture()"):
        from ..runtime.program import request

        program = request.prepare(
            fn,
            args,
            kwargs,
            dtype=dtype,
            mode=mode,
            rules=rules,
            loss=loss,
            loss_scale=loss_scale,
            autocast=autocast,
            backward_in_autocast=backward_in_autocast,
            fake=fake,
            decompositions=decompositions,
            dynamic=dynamic,
        )
        return Capture(Captured.of(program, request.title_of(program.fn)))


def load(path: str | os.PathLike[str], *, max_bytes: int = file.MAX_BYTES) -> Capture:
    """Open a file that `Capture.save` wrote. It draws, tabulates and gives findings, and runs no code.

    Raises ValueError, naming the cause, if the file is cut off, damaged, foreign or of a newer
    format, or if it unpacks to more than `max_bytes`.
    """
    return Capture(Captured(file.read(path, max_bytes), "it was loaded from a file"))


def decompose(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    rules: str | None = None,
    mode: str = "train",
) -> Decomposition:
    """Run `fn(*args, **kwargs)` under autocast, and show what it is made of and why.

    The arguments are those of `capture`. Backward is shown if an argument requires a gradient.
    """
    run = capture(fn, args, kwargs, dtype=dtype, rules=rules, mode=mode)
    return decompose_call(run._captured, (args, kwargs))


def diff(a: Capture | tuple[Capture, str], b: Capture | tuple[Capture, str]) -> Diff:
    """List the calls whose dtypes, casts or success differ, each cause before its consequences.

    Calls are paired by their line and module, so the code may have been edited in between.
    It compares no values; `compare` does.

    Args:
        a, b: a capture, which stands for its eager stage, or `(capture, stage)`. The stage "aot"
            stands for AOTAutograd's forward and backward together.
    """
    return Diff(_side(a, "a"), _side(b, "b"))


def compare(a: Capture, b: Capture) -> Comparison:
    """Say whether the values of two runs differ by more than rounding, why, and where they first part.

    Both sides run again, as captured and in float32. Compiled code runs with its real backend.
    Raises ValueError if the outputs cannot be matched.

    Args:
        a, b: captures, or files that were saved with `sketches=True` and loaded.
    """
    for argument, run in (("a", a), ("b", b)):
        if not isinstance(run, Capture):
            raise TypeError(f"{argument} must be a capture, such as ax.capture(model, (x,)), not {type(run).__name__}.")
    return comparison.compared(a._captured, b._captured)


def _side(given: object, argument: str) -> StageSide:
    wanted = f"{argument} must be a capture, or a pair such as (capture, 'aot')"
    if isinstance(given, Capture):
        return side(given._captured)
    if not (isinstance(given, (tuple, list)) and len(given) == 2):
        raise TypeError(f"{wanted}, not {type(given).__name__}.")
    run, name = given
    if not (isinstance(run, Capture) and isinstance(name, str)):
        raise TypeError(f"{wanted}, not ({type(run).__name__}, {type(name).__name__}).")
    return side(run._captured, name)


class Capture:
    """One step of the user's code, in every stage. Made by `capture`, `record`, `watch` and `load`."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured

    @property
    def output(self) -> Any:
        """What the code returned, detached."""
        return self._captured.output

    @output.setter
    def output(self, output: Any) -> None:
        self._captured.output = output

    @property
    def exception(self) -> Exception | None:
        """What it raised, or None."""
        return self._captured.exception

    @exception.setter
    def exception(self, exception: Exception | None) -> None:
        self._captured.exception = exception

    @property
    def stages(self) -> tuple[str, ...]:
        """The stages that can be asked for."""
        return self._captured.stages

    def table(self, stage: str = "eager") -> pd.DataFrame:
        """One row per op. `attrs` holds the stage's `status` and `notes`."""
        from ..view.table import op_table

        return op_table(self._captured.recording, self._warned(stage))

    def fx(self, stage: str) -> list[torch.fx.GraphModule]:
        """The graphs of a compiled stage, as a backend would get them."""
        if stage == "eager":
            raise ValueError(f"The eager stage has no FX graph. Choose {quoted(self.stages[1:])}.")
        if self._warned(stage).name not in self._captured.graphs:
            raise ValueError("FX graphs are not kept in a saved capture. Its table() has their nodes.")
        return list(self._captured.graphs[stage])

    def notes(self, stage: str = "eager") -> list[str]:
        """What must be said about a stage: its error, why it is empty, its graph breaks."""
        return wording.remarks(self._captured.recording, self._captured.stage(stage))

    def graph_breaks(self) -> pd.DataFrame:
        """Where dynamo ended a graph or skipped a function: `reason`, `file`, `line`."""
        from ..view.table import break_table

        return break_table(self._captured.stage("dynamo"))

    def saved_tensors(self, stage: str = "eager") -> pd.DataFrame:
        """The tensors saved for backward, in "eager" or "aot_backward", with their `dtype` and `bytes`."""
        return saved_table(self._captured.recording, self._warned(stage))

    def cost(self) -> pd.DataFrame:
        """One row per call site and phase, with its `dtype`, FLOPs and bytes, the most FLOPs first. Runs nothing."""
        from ..view.cost import cost_table

        self._captured.checked("eager")
        return cost_table(self._captured.recording)

    def backend_ops(self) -> pd.DataFrame:
        """The ops and dtypes that a backend must support to run this capture's AOT graphs."""
        from ..view.backend_ops import backend_table

        names = ("aot_forward", "aot_backward") if "aot_forward" in self.stages else ("aot_inference",)
        return backend_table([self._warned(name) for name in names])

    @property
    def findings(self) -> Findings:
        """What is wrong, gravest first, from what has been captured so far. Runs nothing."""
        self._captured.checked("eager")
        return shown(self._captured.recording)

    def diagnose(self, compiled: bool | None = None) -> Findings:
        """Run the code again, unobserved and in float32, and return the `findings` with that evidence.

        If the run is broken or a result is off, it tries the fixes that the checks propose, searches for the line to
        blame where none helps, and looks for a patch. The result's `complete` is False if some of that could not be
        done, as for a step that does not repeat.

        Args:
            compiled: whether to compare the compiled code with the eager code too. With None, only if the captured
                code uses `torch.compile`.

        Raises:
            StaleCapture: the weights or inputs have changed since the capture.
        """
        if compiled is not None and not isinstance(compiled, bool):
            raise TypeError(f"compiled= must be True, False or None, not {compiled!r}.")
        with resting_on_torch("diagnose()"):
            self._captured.diagnose(compiled)
        self._captured.recording.latest_result = ""
        return self.findings

    def accuracy(self, inputs: Iterable[Any] | None = None) -> pd.DataFrame:
        """One row per call site, with its error against a float32 run and its share of the final error.

        With further batches as `inputs`, each row has its worst figures over all batches.
        """
        from ..view.accuracy import site_table

        with resting_on_torch("accuracy()"):
            table = site_table(worst_accuracy(self._captured, inputs))
        self._captured.recording.latest_result = "Accuracy"
        return table

    def gradient_errors(self) -> pd.DataFrame:
        """One row per parameter, with its gradient's error against a float32 run and the share that float16 flushes."""
        from ..view.accuracy import gradient_table

        mode = self._captured.recording.settings.mode
        if mode != "train":
            raise ValueError(f"gradient_errors() needs a capture with mode='train', and this one has mode={mode!r}.")
        with resting_on_torch("gradient_errors()"):
            return gradient_table(self._captured.measured("gradient_errors()"))

    def repair(
        self,
        tolerance: float | None = None,
        grad_tolerance: float | None = None,
        *,
        max_runs: int | None = None,
        inputs: Iterable[Any] | None = None,
        margin: float = 1,
    ) -> Repair:
        """Find the fewest call sites to run in float32, and confirm them by running the code.

        Args:
            tolerance, grad_tolerance: the largest relative error of the outputs, and of the gradients.
            max_runs: how often the code may run.
            inputs: further batches that the repair must hold for, each an `args` tuple, a tensor or `kwargs`.
            margin: no value of forward may overflow if it is this many times as large.
        """
        with resting_on_torch("repair()"):
            found = repair(self._captured, tolerance, grad_tolerance, max_runs, inputs, margin)
        self._captured.recording.latest_result = "Repair"
        return found

    def what_if(
        self,
        formats: str | Mapping[str, str | None],
        *,
        inputs: Iterable[Any] | None = None,
        metric: Callable[[Any, Any], Any] | str | None = None,
    ) -> Plan:
        """Emulate a format of 8 or 4 bits on the unchanged model, and measure its error against float32.

        Args:
            formats: "fp8", "fp8-rowwise", "mxfp8", "mxfp4" or "nvfp4" for every eligible layer, or a mapping from
                module patterns, such as "*.mlp", to these.
            inputs: further batches, each an `args` tuple, a tensor or `kwargs`. The error is the worst of all.
            metric: "kl", or a function of the float32 output and this one. By default the relative L2 error.
        """
        with resting_on_torch("what_if()"):
            return what_if(self._captured, formats, inputs, metric)

    def plan(
        self,
        formats: Iterable[str] | str,
        tolerance: float,
        *,
        grad_tolerance: float | None = None,
        metric: Callable[[Any, Any], Any] | str | None = None,
        inputs: Iterable[Any] | None = None,
        max_runs: int | None = None,
    ) -> Plan:
        """Put as many FLOPs as can be in these formats, the cheapest first, and show by a run that the tolerance holds.

        The other arguments are those of `what_if` and `repair`.
        """
        with resting_on_torch("plan()"):
            return plan(self._captured, formats, tolerance, grad_tolerance, metric, inputs, max_runs)

    def decompose(self, id: str) -> Decomposition:
        """What the call of one node is made of, down to prims."""
        with resting_on_torch("decompose()"):
            return decompose_node(self._captured, id)

    def explore(self) -> Explorer:
        """The explorer, as an ipywidgets widget."""
        return self._widget("eager", "graph")

    def graph(self, stage: str = "eager") -> Explorer:
        """The graph view of a stage."""
        return self._widget(stage, "graph", alone=True)

    def flow(self, stage: str = "eager") -> Explorer:
        """The dtype lanes of a stage."""
        return self._widget(stage, "flow", alone=True)

    def to_graphviz(self, stage: str = "eager", module: str = "") -> graphviz.Digraph:
        """One module's level of a stage, with its submodules closed."""
        from ..view.dot import level_graph

        return level_graph(self._captured.recording, self._captured.stage(stage), module)

    def to_html(
        self, path: str | os.PathLike[str], stages: Iterable[str] | str | None = None, *, source: bool = True
    ) -> Path:
        """Write a page that needs neither Python nor a network.

        By default it holds the stages captured so far, dynamo, and the AOT stages of the mode.
        `source=False` leaves source lines and paths out, for sharing.
        """
        return write_report(self._captured, path, stages, source)

    def save(self, path: str | os.PathLike[str], *, sketches: bool = False) -> Path:
        """Write all that has been captured so far to a file that `load` opens.

        `sketches=True` runs the code again, and adds a few numbers for each value, so that `compare` takes the file.
        """
        self._captured.checked("eager")
        if not sketches:
            return file.save(self._captured.recording, path)
        check_destination(path, "capture.ampx")
        found = comparison.sketches(self._captured)
        return file.save(replace(self._captured.recording, sketches=found), path)

    def release(self) -> None:
        """Drop the code, its inputs and its output. The stages captured so far stay."""
        self._captured.program = self._captured.output = self._captured.plan_again = None
        if self.exception:
            from ..runtime.internals import frames

            for error in frames.causes(self.exception):
                error.with_traceback(None)  # Its frames lead back to the caller's variables.

    def __repr__(self) -> str:
        if not self._captured.recording.stages:
            return "A capture that is still being recorded."
        return text.summary(self._captured.recording, self.stages)

    def _ipython_display_(self) -> None:
        from IPython.core.getipython import get_ipython
        from IPython.display import display

        if hasattr(get_ipython(), "kernel") and self._captured.recording.stages:
            display(self.explore())
        else:
            display({"text/plain": repr(self)}, raw=True)

    def _widget(self, stage: str, view: str, alone: bool = False) -> Explorer:
        from .widget import Explorer

        self._captured.stage(stage)
        return Explorer(self, stage=stage, view=view, alone=alone)

    def _warned(self, name: str) -> Stage:
        """Give a stage, and warn if it failed or was skipped: a table or a list cannot say why it is short."""
        stage = self._captured.stage(name)
        if name != "eager" and stage.status in ("failed", "skipped"):
            warnings.warn(f"{name}: {wording.remarks(self._captured.recording, stage)[0]}", stacklevel=3)
        return stage
