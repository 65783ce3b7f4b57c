"""The object that users hold."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import TorchTooDifferent, resting_on_torch
from ..model.destination import check_destination
from ..model.graph import Stage
from ..model.recording import STAGE_TITLES, Recording
from ..view import findings, text, wording

# A loaded capture must draw without torch, so all that needs it is imported where it is used.
if TYPE_CHECKING:
    import graphviz
    import pandas as pd
    import torch

    from ..model.finding import Finding
    from ..trace.program.program import Program
    from .decomposition import Decomposition
    from .diff import Diff
    from .repair import Repair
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
        from ..trace.program import request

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
        return Capture._of(program, request.title_of(program.fn))


class Capture:
    """One step of the user's code, in every stage. Made by `capture`, `record`, `watch` and `load`.

    Attributes:
        output: what the code returned, detached.
        exception: what it raised, or None.
    """

    def __init__(self, recording: Recording, why_no_rerun: str = "it has been released") -> None:
        self._recording, self._why_no_rerun = recording, why_no_rerun
        self._program: Program | None = None
        self._graphs: dict[str, list[torch.fx.GraphModule]] = {}
        self.output: Any = None
        self.exception: Exception | None = None

    @classmethod
    def _of(cls, program: Program, title: str) -> Capture:
        import torch

        from ..trace import stages

        run = cls(
            Recording(title, program.settings, str(torch.__version__), notes=wording.rules_notes(program.settings))
        )
        run._recording.uses_compile = program.was_compiled
        program, outcome = stages.add_eager(program, run._recording)
        run._program, run.output, run.exception = program, outcome.output, outcome.exception
        if run._recording.evidence.device_lost:
            run._program, run._why_no_rerun = None, "its device has stopped answering"
        return run

    @property
    def stages(self) -> tuple[str, ...]:
        """The stages that can be asked for."""
        offered = set(self._recording.stages)
        if self._program:
            from ..trace import stages

            offered |= stages.offered(self._program)
        return tuple(name for name in STAGE_TITLES if name in offered)

    def table(self, stage: str = "eager") -> pd.DataFrame:
        """One row per op. `attrs` holds the stage's `status` and `notes`."""
        from ..view.table import op_table

        return op_table(self._recording, self._warned(stage))

    def fx(self, stage: str) -> list[torch.fx.GraphModule]:
        """The graphs of a compiled stage, as a backend would get them."""
        if stage == "eager":
            raise ValueError(f"The eager stage has no FX graph. Choose {_listing(self.stages[1:])}.")
        if self._warned(stage).name not in self._graphs:
            raise ValueError("FX graphs are not kept in a saved capture. Its table() has their nodes.")
        return list(self._graphs[stage])

    def notes(self, stage: str = "eager") -> list[str]:
        """What must be said about a stage: its error, why it is empty, its graph breaks."""
        return wording.remarks(self._recording, self._stage(stage))

    def graph_breaks(self) -> pd.DataFrame:
        """Where dynamo ended a graph or skipped a function: `reason`, `file`, `line`."""
        from ..view.table import break_table

        return break_table(self._stage("dynamo"))

    def saved_tensors(self, stage: str = "eager") -> pd.DataFrame:
        """The tensors saved for backward, in "eager" or "aot_backward", with their `dtype` and `bytes`."""
        from ..view.saved import saved_table

        return saved_table(self._recording, self._warned(stage))

    def backend_ops(self) -> pd.DataFrame:
        """The ops and dtypes that a backend must support to run this capture's AOT graphs."""
        from ..view.backend_ops import backend_table

        names = ("aot_forward", "aot_backward") if "aot_forward" in self.stages else ("aot_inference",)
        return backend_table([self._warned(name) for name in names])

    @property
    def findings(self) -> list[Finding]:
        """What is wrong, gravest first, from what has been captured so far. Runs nothing."""
        self._checked("eager")
        return findings.shown(self._recording)

    def diagnose(self, compiled: bool | None = None) -> list[Finding]:
        """`findings`, after the checks that run the code again: unobserved, in float32, and compiled."""
        from .diagnose import diagnose

        with resting_on_torch("diagnose()"):
            return diagnose(self, compiled)

    def accuracy(self) -> pd.DataFrame:
        """One row per call site, with its error against a float32 run and its share of the final error."""
        from .accuracy import accuracy

        with resting_on_torch("accuracy()"):
            return accuracy(self)

    def gradient_errors(self) -> pd.DataFrame:
        """One row per parameter, with its gradient's error against a float32 run and the share that float16 flushes."""
        from .accuracy import gradient_errors

        with resting_on_torch("gradient_errors()"):
            return gradient_errors(self)

    def repair(
        self, tolerance: float | None = None, grad_tolerance: float | None = None, *, max_runs: int | None = None
    ) -> Repair:
        """Find the fewest call sites to run in float32, and confirm them by running the code."""
        from .repair import repair

        with resting_on_torch("repair()"):
            return repair(self, tolerance, grad_tolerance, max_runs)

    def decompose(self, id: str) -> Decomposition:
        """What the call of one node is made of, down to prims."""
        from .decomposition import decompose_node

        with resting_on_torch("decompose()"):
            return decompose_node(self, id)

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

        return level_graph(self._recording, self._stage(stage), module)

    def to_html(
        self, path: str | os.PathLike[str], stages: Iterable[str] | str | None = None, *, source: bool = True
    ) -> Path:
        """Write a page that needs neither Python nor a network.

        By default it holds the stages captured so far, dynamo, and the AOT stages of the mode.
        `source=False` leaves source lines and paths out, for sharing.
        """
        from ..view.report import write_page

        destination = check_destination(path)
        return write_page(destination, self._page(stages, source))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write all that has been captured so far to a file that `load` opens."""
        from ..model.file import save

        self._checked("eager")
        return save(self._recording, path)

    def release(self) -> None:
        """Drop the code, its inputs and its output. The stages captured so far stay."""
        self._program = self.output = None
        if self.exception:
            from ..trace.internals import frames

            for error in frames.causes(self.exception):
                error.__traceback__ = None  # Its frames lead back to the caller's variables.

    def __repr__(self) -> str:
        if not self._recording.stages:
            return "A capture that is still being recorded."
        return text.summary(self._recording, self.stages)

    def _ipython_display_(self) -> None:
        from IPython.core.getipython import get_ipython
        from IPython.display import display

        if hasattr(get_ipython(), "kernel") and self._recording.stages:
            display(self.explore())
        else:
            display({"text/plain": repr(self)}, raw=True)

    def _page(self, names: Iterable[str] | str | None, source: bool = True) -> str:
        from ..view.report import page
        from .decomposition import decompose_all

        if names is None:
            names = list(self._recording.stages)
            if self._program:
                from ..trace import stages

                names += stages.usual(self._program)
        wanted = [self._checked(name) for name in ([names] if isinstance(names, str) else names)]
        if not wanted:
            raise ValueError(f"stages= is empty. Choose among {_listing(self.stages)}.")
        shown = [self._stage(name) for name in self.stages if name in wanted]
        with suppress(TorchTooDifferent), resting_on_torch("decompose()"):
            decompose_all(self)
        return page(self, shown, source)

    def _diff_from(self, earlier: Capture) -> Diff:
        from .diff import diff

        return diff(earlier, self)

    def _widget(self, stage: str, view: str, alone: bool = False) -> Explorer:
        from .widget import Explorer

        self._stage(stage)
        return Explorer(self, stage=stage, view=view, alone=alone)

    def _runnable(self, work: str, values: bool = True) -> Program:
        """The program, for work that runs it again and perhaps needs the values that it had."""
        if self._program is None:
            raise RuntimeError(f"{work} runs the code again, which this capture cannot: {self._why_no_rerun}.")
        if values:
            if self._program.settings.fake:
                raise RuntimeError(f"{work} needs real values, and this capture was made with fake=True.")
            self._program.check_fresh()
        return self._program

    def _again(self, **settings: Any) -> Capture:
        """A new capture of the same call, with other `Settings`."""
        return Capture._of(
            self._runnable("Changing a setting", values=False).variant(**settings), self._recording.title
        )

    def _checked(self, name: str) -> str:
        if name in self.stages:
            return name
        if not self._recording.stages:
            raise RuntimeError("This capture is still being recorded. Use it after its block has ended.")
        if name not in tuple(STAGE_TITLES):
            problem = f"There is no stage {name!r}"
        elif self._program is None:
            problem = f"Stage {name!r} runs the code again, which this capture cannot: {self._why_no_rerun}"
        else:
            problem = f"Stage {name!r} needs mode='train'"
        raise ValueError(f"{problem}. Choose {_listing(self.stages)}.")

    def _stage(self, name: str) -> Stage:
        if self._checked(name) not in self._recording.stages:
            from ..trace import stages

            assert self._program
            self._graphs |= stages.add_compiled(name, self._program, self._recording)
        return self._recording.stages[name]

    def _warned(self, name: str) -> Stage:
        """A table or a list cannot say why it is short, so a warning does."""
        stage = self._stage(name)
        if name != "eager" and stage.status in ("failed", "skipped"):
            warnings.warn(f"{name}: {wording.remarks(self._recording, stage)[0]}", stacklevel=3)
        return stage


def _listing(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
