"""`check_op`, and the `OpCheck` that it gives."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import progress
from ..errors import TorchTooDifferent, resting_on_torch
from ..model.destination import check_destination, write_whole
from ..model.finding import Finding
from ..model.recording import stages_of
from ..view import display, report
from ..view import op_check as shown
from ..view.findings import shown as findings_of
from .batches import calls_in
from .capture import Capture
from .captured import Captured
from .decomposition import decompose_all

if TYPE_CHECKING:
    import pandas as pd

    from ..ops.checking import CheckedOp
    from ..ops.subject import Subject
    from .op_widget import OpExplorer

_COLUMNS = ["condition", "result", "dtype", "error", "allowed", "outcome", "detail"]


def check_op(
    op: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    inputs: Iterable[Any] | None = None,
    rules: str | None = None,
    compiled: bool = True,
    seed: int = 0,
) -> OpCheck:
    """Say whether an op and its gradients are right, across dtypes, autocast, sizes, layouts, values and grad modes.

    It needs one example and no tolerance. Your tensors and torch's settings are as before afterwards.
    Raises ValueError if the reference raises on the example, or if the outputs of the two cannot be paired.

    Args:
        op: a function, a module, an autograd Function or an operator.
        args: one example: a tuple of arguments, or one tensor. The gradients of those that require one are checked.
        kwargs: the example's keyword arguments.
        reference: plain torch that takes the same arguments. Without it, the op is held to itself.
        inputs: further examples, each an `args` tuple, a tensor or `kwargs`.
        rules: whose cast lists apply under autocast, as in `capture`.
        compiled: False leaves out the graphs of dynamo and AOTAutograd, which take longest.
        seed: of the values and gradients that it draws.
    """
    with resting_on_torch("check_op()"):
        from ..ops.checking import check
        from ..ops.subject import Subject
        from ..runtime.internals.structures import all_tensors
        from ..runtime.program import request

        for name, fn in (("op", op), ("reference", op if reference is None else reference)):
            if not callable(fn):
                raise TypeError(
                    f"{name} must be a function, a module, an autograd Function or an operator, not "
                    f"{type(fn).__name__}. Write check_op(my_op, (x, w), reference=plain), and call neither."
                )
        if not isinstance(compiled, bool):
            raise TypeError(f"compiled= must be True or False, not {compiled!r}.")
        if type(seed) is not int or not 0 <= seed < 2**62:
            raise ValueError(f"seed= must be a whole number from 0 on, not {seed!r}.")
        if any(tensor.is_meta for _, tensor in all_tensors((args, kwargs))):
            raise ValueError("The example needs real values, and meta tensors have none.")
        program = request.prepare(
            op, args, kwargs, dtype=None, mode="train", rules=rules, loss=None, loss_scale=1, autocast=False
        )
        subject = Subject(program, None if reference is None else request.plain_callable(reference), seed)
        if not subject.example.operands:
            raise ValueError("The example holds no tensor. Pass the op's tensors in args, as in (x, w).")
        further = [subject.example_of(*call) for call in calls_in(() if inputs is None else inputs, program)]
        title = request.title_of(program.fn)
        with progress.shown(f"Checking {title}") as say:
            return OpCheck(title, subject, check(subject, further, compiled, say))


class OpCheck:
    """Whether an op is right, under each condition. Made by `check_op`.

    Attributes:
        findings: one for each fault, gravest first. Each has its `condition`, and the `code` that reproduces it.
        calls: how often the check called the op.
    """

    def __init__(self, title: str, subject: Subject, checked: CheckedOp) -> None:
        self._title, self._subject = title, subject
        self._verdict, self._conditions, self._recording = checked
        self._shown = shown.OpFindings(self._verdict, self._recording)
        self.findings: list[Finding] = self._shown
        self.calls = self._verdict.calls

    @property
    def ok(self) -> bool:
        """Whether there is no error and no warning."""
        return all(finding.severity == "note" for finding in self.findings)

    def __bool__(self) -> bool:
        """So that `assert ax.check_op(...)` cannot pass on a wrong op."""
        return self.ok

    def table(self) -> pd.DataFrame:
        """One row for each condition and result, with its `error`, what is `allowed`, and its `outcome`."""
        import pandas as pd

        rows = [[getattr(cell, column) for column in _COLUMNS] for cell in self._verdict.cells]
        return pd.DataFrame(rows, columns=_COLUMNS).astype({"error": float, "allowed": float})

    def capture(self, condition: str) -> Capture:
        """Run the op under one condition of the table, and record it."""
        if condition not in self._conditions:
            close = get_close_matches(str(condition), self._conditions, 1)
            hint = f"Did you mean {close[0]!r}?" if close else "See the column `condition` of table()."
            raise ValueError(f"There is no condition {condition!r}. {hint}")
        if condition in self._verdict.unsafe:
            raise RuntimeError(
                f'Under "{condition}" the op writes out of bounds, so recording it could end the process.'
            )
        with resting_on_torch("capture()"):
            from ..ops.captures import program_under
            from ..runtime.internals import frames

            program = program_under(self._subject, self._conditions[condition])
            run = Captured.of(program, f"{self._title} ({condition})")
        shown_here = [one for one in self._verdict.findings if condition in (one.condition, *one.also_under)]
        run.recording.op_findings = [finding.without_code() for finding in shown_here]
        frames.add_sources([site for finding in shown_here for site in finding.sites], run.recording.sources)
        return Capture(run)

    def explore(self) -> OpExplorer:
        """The matrix of conditions by results, as a widget. A click on a cell opens the explorer on that run."""
        from .op_widget import OpExplorer

        return OpExplorer(display.as_html(shown.matrix_blocks(self._verdict)), self._explorer)

    def _explorer(self, condition: str) -> Any:
        run = self.capture(condition)
        return run._widget(self._stages(run._captured, condition)[0], "graph")

    def _stages(self, run: Captured, condition: str) -> tuple[str, ...]:
        """The stages that show a condition, that which it is about first."""
        backend = self._conditions[condition].backend
        if backend is None:
            return ("eager",)
        compiled = stages_of(run.recording.settings.mode)
        return (*(compiled[:1] if backend == "eager" else compiled[1:]), "eager")

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the findings, the matrix and the explorer of each run to a page that needs no Python or network."""
        destination = check_destination(path)
        with progress.shown(f"Writing the report of {self._title}") as say:
            states = {}
            for condition in self._conditions:
                say(condition)
                states[condition] = self._viewer_state(condition)
        page = shown.page(self._title, [*self._summary(), *shown.matrix_blocks(self._verdict)], states)
        return write_whole(destination, page.encode("utf-8", "backslashreplace"))

    def _viewer_state(self, condition: str) -> dict[str, Any] | str:
        try:
            run = self.capture(condition)._captured
        except RuntimeError as refusal:
            return str(refusal)
        names = [run.stage(name).name for name in self._stages(run, condition)]
        with suppress(TorchTooDifferent), resting_on_torch("decompose()"):
            decompose_all(run)
        in_order = tuple(name for name in run.stages if name in names)
        return report.viewer_state(run.recording, list(findings_of(run.recording)), in_order) | {"stage": names[0]}

    def _summary(self) -> list[display.DisplayBlock]:
        return shown.summary(self._title, self._verdict, self._shown)

    def __repr__(self) -> str:
        return display.as_text(self._summary())

    def _ipython_display_(self) -> None:
        """The findings are an output of their own, which outlasts the kernel."""
        from IPython.core.getipython import get_ipython
        from IPython.display import display as show

        show({"text/plain": repr(self), "text/html": display.as_html(self._summary())}, raw=True)
        if hasattr(get_ipython(), "kernel"):
            show(self.explore())
