"""What a call is made of, from autocast's casts down to prims."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..analysis.call_nodes import CallIndex, CallNodes
from ..model.decomposition import Tree, Why
from ..model.graph import Node
from ..model.recording import Recording
from ..view import decomposition as view
from ..view import wording
from ..view.decomposition_text import text
from .captured import Captured

if TYPE_CHECKING:
    import pandas as pd


class Decomposition:
    """The tree of a call: what ran, and what each decomposition table makes of it.

    Made by `decompose` and `Capture.decompose`. A function that makes several calls has a tree for each.
    """

    def __init__(self, calls: list[view.Placed], recording: Recording, notes: Iterable[str] = ()) -> None:
        self._calls = calls
        self._settings = wording.settings_line(recording)
        self._trees = [call.tree for call in calls]
        self._notes = [*notes, *(wording.rules_notes(recording.settings) if recording.settings.imitated else ())]

    def table(self) -> pd.DataFrame:
        """One row per step: `level`, `op`, `parent` (a row's index), `in_dtypes`, `out_dtypes`, `why`, and more."""
        from ..view.decomposition_tables import step_table

        return step_table(self._trees)

    def modes(self) -> pd.DataFrame:
        """The forward ops that reach a backend in train, no_grad and inference, in eager and under AOTAutograd."""
        from ..view.decomposition_tables import route_table

        return route_table(self._trees)

    def registrations(self) -> pd.DataFrame:
        """The kernels that the dispatcher holds for the call's operators."""
        from ..view.decomposition_tables import registration_table

        return registration_table(self._trees)

    def __repr__(self) -> str:
        return text(self._calls, self._settings, self._notes)

    def _repr_html_(self) -> str:
        return view.standalone(self._calls, self._settings, self._notes, repr(self))


def decompose_call(run: Captured, arguments: Any) -> Decomposition:
    """The decomposition of each call that the captured function made on these arguments."""
    from ..recorder.eager.specs import dtypes_in

    recording = run.recording
    failure = recording.stages["eager"].failure
    if run.exception and failure and failure.phase == "forward" and not _reached_a_kernel(recording):
        raise run.exception
    outermost = [call for call in CallIndex(recording).all if call.parent is None and call.head.call.phase == "forward"]
    calls = [_placed(recording, call, tree) for call, tree in zip(outermost, _grown(run, outermost), strict=True)]
    own_line = recording.code(run.runnable("decompose()", values=False).site)
    calls = [call._replace(code="") if call.code == own_line else call for call in calls]
    if not calls:
        why = Why(f"{recording.title} runs no op on these arguments.")
        calls = [view.Placed(Tree(recording.title, dtypes_in(arguments), (), why))]
    if len(calls) == 1 and not (failure and failure.phase == "forward"):
        calls = [calls[0]._replace(tree=replace(calls[0].tree, out_dtypes=dtypes_in(run.output)))]
    notes = []
    has_backward = any(node.call.phase == "backward" for node in recording.by_id.values())
    if failure and not any(failure.message in note for call in calls for note in call.tree.notes):
        notes.append(f"{wording.failure_headline(recording, recording.stages['eager'])}: {failure.message}")
    elif recording.settings.mode == "train" and not failure and not has_backward:
        notes.append("No backward op ran. Backward is shown where an argument requires a gradient.")
    return Decomposition(calls, recording, notes)


def decompose_node(run: Captured, id: str) -> Decomposition:
    """The decomposition of the forward call that a node of any stage belongs to."""
    recording = run.recording
    if not isinstance(id, str) or id not in recording.by_id:
        raise ValueError(f"No node has the id {id!r}. See the id column of table().")
    index = CallIndex(recording)
    node = recording.by_id[id]
    found = recording.decompositions
    _link(run, index, [node])
    if id not in found.tree_of:
        raise RuntimeError(
            f"This capture was saved before the call of {id} was decomposed, and a file does not hold the "
            "arguments of calls. Call decompose() or to_html() before save()."
        )
    call = _placed(recording, index.of(node), found.trees[found.tree_of[id]])
    return Decomposition([call], recording)


def decompose_all(run: Captured) -> None:
    """Give every node captured so far its tree, so that they can be shown with no kernel."""
    recording = run.recording
    _link(run, CallIndex(recording), recording.by_id.values(), for_report=True)


def _link(run: Captured, index: CallIndex, nodes: Iterable[Node], for_report: bool = False) -> None:
    found = run.recording.decompositions
    owners = {node.id: index.of(node) for node in nodes}
    wants_aot = not for_report or len(run.recording.stages) > 1
    will_do = [not (wants_aot and tree.lacks_aot) and (for_report or not tree.is_borrowed) for tree in found.trees]
    places = {call: found.tree_of.get(call.head.id) for call in owners.values()}
    missing = [call for call, place in places.items() if place is None or not will_do[place]]
    if missing and found.noted:
        trees = _grown(run, missing, for_report)
        known = {tree: place for place, tree in enumerate(found.trees)}
        distinct = {id(tree): tree for tree in trees}  # A tree takes long to hash.
        place_of = {key: known.setdefault(tree, len(known)) for key, tree in distinct.items()}
        found.trees[:] = known
        for call, tree in zip(missing, trees, strict=True):
            places[call] = found.tree_of[call.head.id] = place_of[id(tree)]
    found.tree_of.update((node_id, place) for node_id, call in owners.items() if (place := places[call]) is not None)


def _grown(run: Captured, calls: list[CallNodes], for_report: bool = False) -> list[Tree]:
    from ..recorder.decomposition.trees import grow, grow_for_report

    rules = run.program.compile_options.rules_to_apply() if run.program else []
    return (grow_for_report if for_report else grow)(calls, run.recording, run.graphs, rules)


def _placed(recording: Recording, nodes: CallNodes, tree: Tree) -> view.Placed:
    call = nodes.head.call
    return view.Placed(tree, call.module, recording.code(call.site))


def _reached_a_kernel(recording: Recording) -> bool:
    """A call that is refused before any op runs was most likely given wrong arguments."""
    return any("." in node.op for node in recording.stages["eager"].nodes)
