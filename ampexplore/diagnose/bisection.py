"""Searches for the lines whose rounding breaks a run, or puts one of its results beyond its allowance.

The lines are in the order in which they first ran. With all of them in float32 from some line on, the run is mended.
The last line for which that holds is the one that loses the result, since no precision after it gets it back.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..analysis import verdict
from ..analysis.checks.facts import MATRIX_OPS, Facts, base, is_half
from ..model.accuracy import CallSite
from ..model.deviation import Deviation
from ..model.dtypes import HALVES
from ..model.finding import Culprit, Trial
from ..model.graph import GRADIENT_SUM, Node, Site, Value
from ..model.thresholds import DECISIVE_SHARE, MOST_LINES
from ..rerun.sites import Locator
from ..rerun.trial_plan import TrialPlan


class SuspectLine(NamedTuple):
    """The nodes of a line, or of its calls in one module. A line that asks for a dtype's `limits` has none."""

    nodes: tuple[Node, ...] = ()
    limits: Site | None = None


class Bisection:
    """`before` is the run as it is, and `run` judges one under a plan."""

    def __init__(self, facts: Facts, locator: Locator, before: Trial, run: Callable[[TrialPlan], Trial]) -> None:
        self._facts, self._locator, self._before, self._run = facts, locator, before, run
        self._trials: dict[tuple[SuspectLine, ...], Trial] = {}

    def culprit(self) -> Culprit:
        """It has no `after` if even all lines in float32 are no help."""
        lines = _grouped(self._up_to_the_result(), lambda node: node.call.site)
        plan = TrialPlan(self._locator, _sites_of(lines), wide_limits=None)
        everything = self._run(plan) if lines else None
        if everything is None or not verdict.helps(self._before, everything):
            return Culprit((), self._before, None)
        lines = [*(SuspectLine(limits=line) for line in plan.limit_lines), *lines]
        self._trials[tuple(lines)] = everything
        found = self._among(lines)
        nodes = [self._facts.by_id[node_id] for node_id in found.nodes]
        if not self._is_most_of_the_model(nodes):
            return self._with_its_call_first(found, nodes)
        # One line can call a whole `nn.Sequential`. Then its modules are the suspects.
        found = self._among(_grouped(nodes, lambda node: CallSite.of(node.call)._replace(call="")))
        nodes = [self._facts.by_id[node_id] for node_id in found.nodes]
        return Culprit((), self._before, everything, is_spread=True) if self._is_most_of_the_model(nodes) else found

    def _up_to_the_result(self) -> list[Node]:
        """The last update cannot spoil an output or a gradient, and to widen it would take much memory."""
        nodes, worst = self._facts.nodes, self._before.worst
        if not self._before.sound or worst is None or worst.kind == "change":
            return nodes
        last = max((index for index, node in enumerate(nodes) if node.call.phase != "optimizer"), default=0)
        return [node for index, node in enumerate(nodes) if index <= last or not node.call.routine]

    def _with_its_call_first(self, culprit: Culprit, nodes: list[Node]) -> Culprit:
        """The first line may make several calls. The same search tells which of them loses the result."""
        if not nodes or culprit.after is None or culprit.site:
            return culprit
        first_line = [node for node in nodes if node.call.site == nodes[0].call.site]
        calls, later = _grouped(first_line, lambda node: node.call.name), nodes[len(first_line) :]
        start = self._latest_start(calls, [SuspectLine(tuple(later))])
        culprit.nodes = tuple(dict.fromkeys([*_ids_of(calls[start:]), *culprit.nodes]))
        return culprit

    def _latest_start(self, suspects: list[SuspectLine], kept: Sequence[SuspectLine] = ()) -> int:
        """The last of these from which on float32 mends the run, together with those that are `kept` in it."""
        starts = range(1, len(suspects))
        return bisect_left(starts, True, key=lambda index: not self._mends([*suspects[index:], *kept]))

    def _among(self, suspects: list[SuspectLine]) -> Culprit:
        """All of `suspects` together mend the run."""
        start, count = self._latest_start(suspects), len(suspects)
        for end in range(start + 1, min(start + MOST_LINES, count) + 1):
            if self._mends(suspects[start:end]):
                return self._blame(suspects[start:end])
        share = self._own_share(suspects[start:])
        if share is not None and share < DECISIVE_SHARE:
            return Culprit((), self._before, self._trial(suspects[start:]), is_spread=True)
        # What the line has computed is lost again by any of many later lines, or there is a second fault among them.
        ends = range(min(start + MOST_LINES + 1, count), count)
        end = ends.start + bisect_left(ends, True, key=lambda index: self._mends(suspects[start:index]))
        found = self._blame(suspects[start:end])
        if share is not None and self._is_most_of_the_model(_nodes_of(suspects[start:end])):
            return Culprit(_ids_of(suspects[start : start + 1]), self._before, None, share, site=found.site)
        return found

    def _blame(self, suspects: Sequence[SuspectLine]) -> Culprit:
        return Culprit(_ids_of(suspects), self._before, self._trial(suspects), site=suspects[0].limits)

    def _own_share(self, suspects: Sequence[SuspectLine]) -> float | None:
        """The share of the squared error that the first of these makes by itself. None if the run is broken."""
        worst = self._before.worst
        if worst is None or not self._before.sound:
            return None
        whole = min(worst.error, 1.0) ** 2
        with_it, without_it = (_error_like(worst, self._trial(part)) for part in (suspects[1:], suspects))
        return min(1.0, (with_it**2 - without_it**2) / whole)

    def _mends(self, suspects: Sequence[SuspectLine]) -> bool:
        return verdict.helps(self._before, self._trial(suspects))

    def _trial(self, suspects: Sequence[SuspectLine]) -> Trial:
        key = tuple(suspects)
        if key not in self._trials:
            limits = [suspect.limits for suspect in suspects if suspect.limits]
            self._trials[key] = self._run(TrialPlan(self._locator, _sites_of(suspects), limits))
        return self._trials[key]

    def _is_most_of_the_model(self, nodes: list[Node]) -> bool:
        return len(_layers_of(nodes)) > max(MOST_LINES, len(_layers_of(self._facts.nodes)) / 2)


def _grouped(nodes: list[Node], key: Callable[[Node], object]) -> list[SuspectLine]:
    groups: dict[object, list[Node]] = {}
    for node in filter(_can_be_widened, nodes):
        groups.setdefault(key(node), []).append(node)
    return [SuspectLine(tuple(group)) for group in groups.values()]


def _can_be_widened(node: Node) -> bool:
    """Whether it rounds, in a call that Python code has made. The steps of the autograd engine follow forward's."""
    call = node.call
    is_of_engine = call.phase == "backward" and (call.name == GRADIENT_SUM or call.name[:1].isupper())
    if node.kind not in ("op", "cast") or call.phase == "recompute" or is_of_engine:
        return False
    return node.math_mode == "tf32" or any(map(_is_narrow, (*node.inputs, *node.outputs)))


def _is_narrow(value: Value) -> bool:
    return value.dtype in HALVES or value.dtype.startswith("float8")


def _nodes_of(suspects: Sequence[SuspectLine]) -> list[Node]:
    return [node for suspect in suspects for node in suspect.nodes]


def _ids_of(suspects: Sequence[SuspectLine]) -> tuple[str, ...]:
    return tuple(node.id for node in _nodes_of(suspects))


def _sites_of(suspects: Sequence[SuspectLine]) -> list[CallSite]:
    return list(dict.fromkeys(CallSite.of(node.call) for node in _nodes_of(suspects)))


def _layers_of(nodes: list[Node]) -> set[str]:
    products = (node for node in nodes if node.call.phase == "forward" and is_half(node) and base(node) in MATRIX_OPS)
    return {node.call.module for node in products}


def _error_like(result: Deviation, trial: Trial) -> float:
    """At most 100%, which a broken run has too."""
    twin = trial.deviation_like(result)
    return min(twin.error, 1.0) if twin and trial.sound else 1.0
