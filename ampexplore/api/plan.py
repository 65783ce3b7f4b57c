"""`Capture.what_if` and `Capture.plan`, and what they give."""

from __future__ import annotations

import fnmatch
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from .. import progress
from ..model.plan import SCALED_FORMATS, Layer, SavedPlan, flop_shares, parse_format
from ..view import display, torchao_code
from ..view import plan as view
from .batches import batches_of
from .captured import Captured

if TYPE_CHECKING:
    import pandas as pd

    from ..formats.planner import Planner


class Plan:
    """Which layers run in which format of 8 or 4 bits. Made by `Capture.what_if` and `Capture.plan`.

    Attributes:
        formats: by module path. A layer that is not in it stays as the capture ran it.
        flop_share: by format, the share of the eligible layers' FLOPs.
        ok: the code was run with this plan, and met the tolerances; for `what_if`, it was finite. It needs `complete`.
        complete: that run really rounded each of the planned layers.
        rel_error, grad_error: from that run, against float32: of the worst output, or by the metric if one was given,
            and of all gradients together.
        runs: how often the code ran.
        code: source that makes the real conversion with torchao. It calls the captured module `model`.
        notes: all that must be said about it, the verdict first.
    """

    def __init__(self, saved: SavedPlan, is_training: bool, applier: Callable[[], AbstractContextManager[Any]]) -> None:
        self.formats = dict(saved.formats)
        self.flop_share = flop_shares(saved.layers, saved.formats)
        self.ok = saved.ok
        self.complete = saved.complete
        self.rel_error = saved.rel_error
        self.grad_error = saved.grad_error
        self.runs = saved.runs
        self.code = torchao_code.source(saved, is_training)
        self.notes = list(saved.notes)
        self._saved = saved
        self._applier = applier

    def table(self) -> pd.DataFrame:
        """One row per layer: its `format`, `flops`, `sensitivity`, `saturated`, `flushed`, and any `reason` against."""
        return view.as_table(self._saved)

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Within the block, the captured model runs with the plan emulated. Open your autocast region as usual."""
        with self._applier():
            yield

    def __repr__(self) -> str:
        return display.as_text(view.blocks(self._saved, self.code))

    def _repr_html_(self) -> str:
        return display.as_html(view.blocks(self._saved, self.code))


def what_if(run: Captured, formats: Any, inputs: Iterable[Any] | None, metric: Any) -> Plan:
    patterns = dict(formats) if isinstance(formats, Mapping) else {"*": formats}
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("Give one format, or a mapping from module patterns to formats, such as {'*.mlp.*': 'fp8'}.")
    patterns = {pattern: name and parse_format(name) for pattern, name in patterns.items()}
    offered = list(dict.fromkeys(filter(None, patterns.values()))) or [parse_format(formats)]

    def emulate(planner: Planner) -> SavedPlan:
        return planner.what_if(_matched(patterns, planner.plan.layers))

    with progress.shown("Emulating") as report:
        return _planned(run, "what_if()", offered, inputs, metric, report, emulate)


def plan(
    run: Captured,
    formats: Any,
    tolerance: float,
    grad_tolerance: float | None = None,
    metric: Any = None,
    inputs: Iterable[Any] | None = None,
    max_runs: int | None = None,
) -> Plan:
    offered = parse_formats(formats)
    if isinstance(inputs, Iterator):
        inputs = list(inputs)  # The explorer's slider plans again with the same batches.
    _check_bound("tolerance", tolerance)
    if grad_tolerance is not None:
        _check_bound("grad_tolerance", grad_tolerance)
    if max_runs is not None and not (isinstance(max_runs, numbers.Integral) and max_runs >= 5):
        raise ValueError(f"max_runs= must be a whole number, at least 5, not {max_runs!r}.")

    def search(planner: Planner) -> SavedPlan:
        return planner.search(float(tolerance), grad_tolerance, max_runs)

    with progress.shown("Planning") as report:
        found = _planned(run, "plan()", offered, inputs, metric, report, search)
    run.plan_again = lambda bound: plan(run, offered, bound, grad_tolerance, metric, inputs, max_runs)
    return found


def _check_bound(name: str, bound: Any) -> None:
    if isinstance(bound, bool) or not isinstance(bound, numbers.Real) or not 0 < float(bound) < math.inf:
        raise ValueError(f"{name}= bounds an error, so it must be a positive number, not {bound!r}.")


def parse_formats(formats: Any) -> list[str]:
    """The cheapest first."""
    names = formats.split(",") if isinstance(formats, str) else formats
    if not isinstance(names, Iterable) or not (offered := list(dict.fromkeys(map(parse_format, names)))):
        raise ValueError(f"Give a list of formats, among {', '.join(map(repr, SCALED_FORMATS))}.")
    return sorted(offered, key=SCALED_FORMATS.__getitem__)


def _planned(
    run: Captured,
    work: str,
    offered: list[str],
    inputs: Iterable[Any] | None,
    metric: Any,
    report: progress.Report,
    choose: Callable[[Planner], SavedPlan],
) -> Plan:
    metric = metric.strip().lower() if isinstance(metric, str) else metric
    if not (metric is None or metric == "kl" or callable(metric)):
        raise ValueError(f"metric= must be 'kl', or a function of the float32 output and this one, not {metric!r}.")
    batches = batches_of(run, inputs, work)

    from ..diagnose.fitting import fitted
    from ..formats.planner import Planner

    def attempt() -> Plan:
        planner = Planner(batches, offered, metric, report)
        return _kept(run, planner, choose(planner))

    return fitted(attempt, batches)


def _matched(patterns: dict[str, str | None], layers: list[Layer]) -> dict[str, str]:
    """A pattern also covers the modules within those that it matches. The last one that fits a layer counts."""
    eligible = [layer.module for layer in layers if not layer.reason]
    found: dict[str, str | None] = {}
    for pattern, name in patterns.items():
        fitting = [path for path in eligible if any(fnmatch.fnmatchcase(path, p) for p in (pattern, f"{pattern}.*"))]
        if eligible and not fitting:
            raise ValueError(f"The pattern {pattern!r} fits no eligible layer. Their paths are like {eligible[0]!r}.")
        found |= dict.fromkeys(fitting, name)
    return {path: name for path in eligible if (name := found.get(path))}


def _kept(run: Captured, planner: Planner, saved: SavedPlan) -> Plan:
    from ..formats.layers import FormatPlan

    is_training = run.recording.settings.mode == "train"
    if note := torchao_code.about_left_out(saved, is_training):
        saved.notes.insert(1, note)  # Next to the verdict, which it limits.
    run.recording.plan = saved
    run.recording.latest_result = "Plan"
    run.plan_again = None
    return Plan(saved, is_training, FormatPlan(planner.program, dict(saved.formats)).applied)
