"""The object that users hold."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from .model.graph import Stage
from .model.recording import STAGE_TITLES, Recording
from .trace import frames, request, stages
from .trace.assembly import stages_of
from .trace.program import Program
from .view import text, wording

if TYPE_CHECKING:
    import graphviz
    import pandas as pd

    from .view.widget import Explorer

Progress = Callable[[str], None]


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
    """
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
    )
    return Capture(program, request.title_of(program.fn))


class Capture:
    """One step of the user's code, in every stage. Made by `capture`.

    Attributes:
        output: what the code returned, detached.
        exception: what it raised, or None.
    """

    def __init__(self, program: Program, title: str) -> None:
        self._program: Program | None = program
        self._recording = Recording(title, program.settings, str(torch.__version__))
        self._recording.notes += wording.rules_notes(program.settings)
        self._graphs: stages.Graphs = {}
        outcome = stages.add_eager(program, self._recording)
        self.output: Any = outcome.output
        self.exception: Exception | None = outcome.exception

    @property
    def stages(self) -> tuple[str, ...]:
        """The stages that can be asked for."""
        offered = set(self._recording.stages)
        if self._program:
            offered |= {*stages_of(self._recording.settings.mode), "aot_inference"}
        return tuple(name for name in STAGE_TITLES if name in offered)

    def table(self, stage: str = "eager") -> pd.DataFrame:
        """One row per op. `attrs` holds the stage's `status` and `notes`."""
        from .view.table import op_table

        return op_table(self._recording, self._warned(stage))

    def fx(self, stage: str) -> list[torch.fx.GraphModule]:
        """The graphs of a compiled stage, as a backend would get them."""
        if stage == "eager":
            raise ValueError(f"The eager stage has no FX graph. Choose {_listing(self.stages[1:])}.")
        return list(self._graphs[self._warned(stage).name])

    def notes(self, stage: str = "eager") -> list[str]:
        """What must be said about a stage: its error, why it is empty, its graph breaks."""
        return wording.remarks(self._recording, self._stage(stage))

    def graph_breaks(self) -> pd.DataFrame:
        """Where dynamo ended a graph or skipped a function: `reason`, `file`, `line`."""
        from .view.table import break_table

        return break_table(self._stage("dynamo"))

    def saved_tensors(self) -> pd.DataFrame:
        """The tensors that AOTAutograd saves for backward, with their `dtype` and `bytes`."""
        from .view.table import saved_table

        return saved_table(self._recording, self._warned("aot_backward"))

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
        from .view.dot import level_graph

        return level_graph(self._recording, self._stage(stage), module)

    def to_html(self, path: str | os.PathLike[str], stages: Iterable[str] | str | None = None) -> Path:
        """Write a page that needs neither Python nor a network.

        By default it holds the stages captured so far, dynamo, and the AOT stages of the mode.
        """
        from .view.report import check_destination, write_page

        destination = check_destination(path)
        return write_page(destination, self._page(stages))

    def release(self) -> None:
        """Drop the code, its inputs and its output. The stages captured so far stay."""
        self._program = self.output = None
        for error in frames.causes(self.exception) if self.exception else ():
            error.__traceback__ = None  # Its frames lead back to the caller's variables.

    def __repr__(self) -> str:
        return text.summary(self._recording, self.stages)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = self.explore()._repr_mimebundle_(**options) or ({}, {})
        return {**data, "text/plain": repr(self)}, metadata

    def _page(self, names: Iterable[str] | str | None) -> str:
        from .view.report import page

        if names is None:
            own = stages_of(self._recording.settings.mode) if self._program else ()
            names = [*self._recording.stages, *own]
        wanted = [self._checked(name) for name in ([names] if isinstance(names, str) else names)]
        if not wanted:
            raise ValueError(f"stages= is empty. Choose among {_listing(self.stages)}.")
        return page(self._recording, [self._stage(name) for name in self.stages if name in wanted])

    def _widget(self, stage: str, view: str, alone: bool = False) -> Explorer:
        from .view.widget import Explorer

        self._stage(stage)
        return Explorer(self._recording, self.stages, self._stage, stage=stage, view=view, alone=alone)

    def _checked(self, name: str) -> str:
        if name in self.stages:
            return name
        if name not in tuple(STAGE_TITLES):
            problem = f"There is no stage {name!r}"
        elif self._program is None:
            problem = f"Stage {name!r} was not captured before release()"
        else:
            problem = f"Stage {name!r} needs mode='train'"
        raise ValueError(f"{problem}. Choose {_listing(self.stages)}.")

    def _stage(self, name: str, progress: Progress | None = None) -> Stage:
        if self._checked(name) not in self._recording.stages:
            assert self._program
            if name not in stages_of(self._recording.settings.mode):
                self._stage("dynamo", progress)  # Its nodes link to that stage.
            layout = "Capturing {desc} [{elapsed}]"
            with tqdm(desc=name, bar_format=layout, leave=False, disable=progress is not None) as bar:
                report = progress or (lambda doing: bar.set_description_str(f"{name}: {doing}"))
                self._graphs |= stages.add_compiled(name, self._program, self._recording, report)
        return self._recording.stages[name]

    def _warned(self, name: str) -> Stage:
        """A table or a list cannot say why it is short, so a warning does."""
        stage = self._stage(name)
        if name != "eager" and stage.status in ("failed", "skipped"):
            warnings.warn(f"{name}: {wording.remarks(self._recording, stage)[0]}", stacklevel=3)
        return stage


def _listing(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
