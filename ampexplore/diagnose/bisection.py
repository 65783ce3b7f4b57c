"""Searches for the lines whose rounding breaks a run, or puts one of its results beyond its allowance.

The lines are in the order in which they first ran. With all of them in float32 from some line on, the run is mended.
The last line for which that holds is the one that loses the result, since no precision after it gets it back.
The lines after it are then added, until float32 in those alone mends the run. "Mends" is `verdict.helps`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..analysis import verdict
from ..analysis.checks.facts import MATRIX_OPS, Facts, base, is_half
from ..analysis.search import find_boundary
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
    """One search. `before` is the judged run as it is, and `run` makes and judges one under a plan."""

    def __init__(self, facts: Facts, locator: Locator, before: Trial, run: Callable[[TrialPlan], Trial]) -> None:
        self._facts = facts
        self._locator = locator
        self._before = before
        self._run = run
        self._trials: dict[tuple[SuspectLine, ...], Trial] = {}

    def culprit(self) -> Culprit:
        """Find the lines to blame. The result has no nodes and no `after` if even all lines in float32 are no help."""
        lines = _grouped(self._nodes_up_to_the_result(), lambda node: node.call.site)
        if not lines:
            return Culprit((), self._before, None)
        plan = TrialPlan(self._locator, _sites_of(lines), wide_limits=None)
        all_in_float32 = self._run(plan)
        if not verdict.helps(self._before, all_in_float32):
            return Culprit((), self._before, None)
        # That run has shown which lines ask for the limits of a dtype. They are suspects too.
        lines = [*(SuspectLine(limits=line) for line in plan.limit_lines), *lines]
        self._trials[tuple(lines)] = all_in_float32

        found = self._culprit_among(lines)
        nodes = self._nodes_blamed(found)
        if not self._is_most_of_the_model(nodes):
            return self._with_its_call_first(found, nodes)
        # One line can call a whole `nn.Sequential`. Then its modules are the suspects.
        found = self._culprit_among(_grouped(nodes, lambda node: CallSite.of(node.call)._replace(call="")))
        if self._is_most_of_the_model(self._nodes_blamed(found)):
            return Culprit((), self._before, all_in_float32, is_spread=True)
        return found

    def _nodes_up_to_the_result(self) -> list[Node]:
        """The nodes that may have spoilt the worst result.

        The last update cannot spoil an output or a gradient, and to widen it would take much memory.
        """
        nodes = self._facts.nodes
        worst = self._before.worst
        if not self._before.sound or worst is None or worst.kind == "change":
            return nodes
        last = max((index for index, node in enumerate(nodes) if node.call.phase != "optimizer"), default=0)
        return [node for index, node in enumerate(nodes) if index <= last or not node.call.routine]

    def _culprit_among(self, suspects: list[SuspectLine]) -> Culprit:
        """Narrow down `suspects`, which together mend the run, to those that are to blame."""
        suspects = suspects[self._latest_start(suspects) :]
        # Usually the first line is enough, or it and the next few.
        for count in range(1, min(MOST_LINES, len(suspects)) + 1):
            if self._mends(suspects[:count]):
                return self._blame(suspects[:count])

        share = self._share_of_first(suspects)
        if share is not None and share < DECISIVE_SHARE:
            return Culprit((), self._before, self._trial(suspects), is_spread=True)

        # What the line has computed is lost again by any of many later lines, or there is a second fault among them.
        count = find_boundary(MOST_LINES, len(suspects), lambda count: self._mends(suspects[:count])).past
        found = self._blame(suspects[:count])
        if share is not None and self._is_most_of_the_model(_nodes_of(suspects[:count])):
            # Most of the model in float32 is no fix, so the first line is named by its share alone.
            return Culprit(_ids_of(suspects[:1]), self._before, None, share, site=found.site)
        return found

    def _latest_start(self, suspects: list[SuspectLine], kept: Sequence[SuspectLine] = ()) -> int:
        """The index of the last suspect from which on float32 mends the run. Those `kept` are always in float32."""

        def is_too_late(start: int) -> bool:
            return not self._mends([*suspects[start:], *kept])

        return find_boundary(0, len(suspects), is_too_late).before

    def _with_its_call_first(self, culprit: Culprit, nodes: list[Node]) -> Culprit:
        """Find which call of the culprit's first line loses the result, and put the nodes from that call on first."""
        if not nodes or culprit.after is None or culprit.site:
            return culprit
        first_line = [node for node in nodes if node.call.site == nodes[0].call.site]
        later_lines = SuspectLine(tuple(nodes[len(first_line) :]))
        calls = _grouped(first_line, lambda node: node.call.name)
        start = self._latest_start(calls, kept=[later_lines])
        culprit.nodes = tuple(dict.fromkeys([*_ids_of(calls[start:]), *culprit.nodes]))
        return culprit

    def _blame(self, suspects: Sequence[SuspectLine]) -> Culprit:
        return Culprit(_ids_of(suspects), self._before, self._trial(suspects), site=suspects[0].limits)

    def _nodes_blamed(self, culprit: Culprit) -> list[Node]:
        return [self._facts.by_id[node_id] for node_id in culprit.nodes]

    def _share_of_first(self, suspects: Sequence[SuspectLine]) -> float | None:
        """The share of the squared error that the first suspect makes by itself. None if the run is broken."""
        worst = self._before.worst
        if worst is None or not self._before.sound:
            return None
        with_its_rounding = _error_like(worst, self._trial(suspects[1:]))
        without_its_rounding = _error_like(worst, self._trial(suspects))
        whole = min(worst.error, 1.0)
        return min(1.0, (with_its_rounding**2 - without_its_rounding**2) / whole**2)

    def _mends(self, suspects: Sequence[SuspectLine]) -> bool:
        return verdict.helps(self._before, self._trial(suspects))

    def _trial(self, suspects: Sequence[SuspectLine]) -> Trial:
        """Run the code with these suspects in float32, unless that has been done."""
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
    """The error of the same result in another run. It is at most 100%, which a broken run has too."""
    twin = trial.deviation_like(result)
    return min(twin.error, 1.0) if twin and trial.sound else 1.0
