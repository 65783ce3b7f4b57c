"""One stage as the viewer is sent it: its nodes, values, lines and rows."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from ..analysis import words
from ..analysis.casts import LIST_TITLES, is_forced, label, listed_clause
from ..analysis.compute import ran_in
from ..analysis.gradients import Gradients
from ..model import dtypes
from ..model.graph import WEIGHT_ROLES, Node, Site, Stage, Value
from ..model.recording import Recording
from . import (
    magnitudes,
    wording,
)
from .compact_json import lean, rounded
from .flags import Reword
from .outline import Pass
from .rows import Row

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


def _headline(one: Pass) -> str:
    failed = [leaf for row in one.rows if row.failed for leaf in row.leaves() if leaf.failed]
    if failed:
        name = failed[-1].label
        return f"{name} raised" if name.endswith(one.name) else f"{name} raised in {one.name}"
    tally = one.tally
    calls = words.count(tally.total(), "call")
    changed = tally.total() - tally[""]
    return f"Precision changes at {changed:,} of {calls}" if changed else f"No change of precision in {calls}"


def _dtype_data(name: str) -> dict[str, Any]:
    row = dtypes.FORMATS.get(name)
    limits = {"largest": row.largest, "normal": row.normal, "vanishing": row.tiny / 2} if row else {}
    return {"short": dtypes.short(name), "family": dtypes.family(name), "bits": dtypes.bits(name), **limits}


def _kept_bytes(recording: Recording, stage: Stage) -> Counter[str]:
    """What each node keeps for backward. Parameters and buffers take no memory of their own."""
    kept: Counter[str] = Counter()
    for item in stage.kept:
        if item.role not in WEIGHT_ROLES:
            kept[item.node_id] += item.nbytes
    if stage.name == "aot_forward" and "aot_backward" in recording.stages:
        for node in recording.stages["aot_backward"].saved():
            kept[node.forward_id or ""] += node.outputs[0].nbytes or 0
    return kept


class StageWriter:
    """Nodes refer to values and sites by index, and rows to nodes."""

    def __init__(self, recording: Recording, stage: Stage) -> None:
        self._recording = recording
        self._stage = stage
        self._index = {node.id: index for index, node in enumerate(stage.nodes)}
        self._nonfinite = set(wording.nonfinite_results(stage))
        self._kept = _kept_bytes(recording, stage)
        self._gradients = Gradients(recording, stage)
        self._values: dict[Value, int] = {}
        self._sites: dict[Site, int] = {}
        self._files: dict[str, int] = {}

    def data(self, passes: list[Pass], reword: Reword) -> dict[str, Any]:
        stage = self._stage
        nodes = [self._node(node) for node in stage.nodes]
        data = {
            "name": stage.name,
            "notes": list(map(reword, stage.notes)),
            "failure": self._failure(),
            "breaks": [{"reason": item.reason, "site": self._site(item.site)} for item in stage.breaks],
            "format": magnitudes.measured_format(stage),
            "rangeLine": magnitudes.headline(self._recording, stage),
            "savedLine": wording.saved_line(stage),
            "saved": [self._saved(node) for node in stage.saved()],
            "passes": [self._pass(one) for one in passes],
            "nodes": nodes,
        }
        # Only now is it known which values, sites and files the above refer to.
        names = {value.dtype for value in self._values} | {node["dtype"] for node in nodes if "dtype" in node}
        return data | {
            "values": [self._value_data(value) for value in self._values],
            "sites": [[self._files.setdefault(file, len(self._files)), line] for file, line in self._sites],
            "files": [self._file_data(file) for file in self._files],
            "dtypes": {name: _dtype_data(name) for name in sorted(names)},
        }

    def _failure(self) -> dict[str, Any] | None:
        failure = self._stage.failure
        if failure is None:
            return None
        node = self._recording.by_id.get(failure.node_id or "")
        return lean(
            headline=wording.failure_headline(self._recording, self._stage),
            message=failure.message,
            operands=node and wording.failing_operands(self._recording, node),
            node=failure.node_id,
        )

    def _saved(self, node: Node) -> dict[str, Any]:
        nbytes = node.outputs[0].nbytes
        name = wording.saved_name(self._recording, node)
        return {
            "node": self._index[node.id],
            "name": name,
            "size": "" if nbytes is None else words.size(nbytes),
        }

    def _pass(self, one: Pass) -> dict[str, Any]:
        return {
            "name": one.name,
            "headline": _headline(one),
            "inputs": [[self._value(value), self._index[reader.id]] for value, reader in one.inputs.items()],
            "rows": [self._row(row) for row in one.rows],
        }

    def _row(self, row: Row) -> dict[str, Any]:
        change = row.change
        nodes = [node for leaf in row.leaves() for node in leaf.nodes] if row.kind == "routine" else row.nodes
        spans = magnitudes.spans(self._recording, nodes)
        is_nonfinite = not self._nonfinite.isdisjoint(nodes)
        return lean(
            kind=row.kind,
            label=row.label,
            detail=row.detail,
            module=row.module,
            dtype=row.dtype,
            also=row.dtypes[1:],
            result=row.result,
            nodes=[self._index[node.id] for node in row.nodes],
            main=row.main and self._index[row.main.id],
            children=[self._row(child) for child in row.children],
            calls=row.tally.total() if row.children else None,
            change=change and lean(before=change.before, after=change.after, reason=change.reason, text=change.text),
            sides=row.sides,
            spans={dtype: list(map(rounded, span)) for dtype, span in spans.items()},
            nonfinite=is_nonfinite,
            spoils=is_nonfinite and any(map(magnitudes.makes_nonfinite, nodes)),
            castBefore=row.cast_before,
            castAfter=row.cast_after,
            quiet=row.quiet,
            opaque=row.opaque,
            failed=row.failed,
            open=row.open,
        )

    def _node(self, node: Node) -> dict[str, Any]:
        call = node.call
        site, user_site = self._sites_of(node)
        roles = [wording.operand_name(self._recording, node, value) for value in node.inputs] if node.error else None
        return lean(
            id=node.id,
            op=node.op,
            short=node.short_op,
            fx=node.name,
            kind=node.kind,
            call=call.name,
            phase=call.phase,
            module=call.module,
            layer=call.scope and call.scope.name,
            group=call.group,
            dtype=ran_in(node),
            **self._rule(node),
            site=self._site(site),
            userSite=self._site(user_site),
            ins=[self._value(value) for value in node.inputs],
            outs=[self._value(value) for value in node.outputs],
            after=[self._index[other] for other in node.after],
            autocast=node.autocast,
            reason=node.reason,
            why=node.why,
            computes=self._computed_gradient(node),
            reused=bool(node.reused),
            forward=node.forward_id,
            source=node.source_id,
            eager=node.eager_id,
            error=node.error,
            roles=roles,
            mayDiffer=node.may_differ,
            mathMode=wording.MATH_MODES.get(node.math_mode or ""),
            tf32=node.math_mode == "tf32",
            kept=self._kept[node.id] or None,
        )

    def _sites_of(self, node: Node) -> tuple[Site | None, Site | None]:
        """The line to show for a node, and the user's own line that led there."""
        call = node.call
        failure = self._stage.failure
        if not failure or failure.node_id != node.id or failure.site in (None, call.site):
            return call.site, call.user_site
        # A Function's own Python has raised. Only in forward is the call's line one that led there.
        if call.phase == "forward":
            return failure.site, call.user_site or call.site
        return failure.site, call.user_site

    def _rule(self, node: Node) -> dict[str, str]:
        """The list of autocast's that decides an op's dtype, even where nothing had to be cast."""
        if not is_forced(node):
            return {}
        clause = listed_clause(node, self._recording.settings.rules)
        sentence = f"{clause}, so it runs in {ran_in(node)} whether its input is float32 or half precision."
        return {"list": LIST_TITLES[node.policy or ""], "rule": sentence}

    def _saver(self, value: Value) -> dict[str, str] | None:
        """For an input of a backward graph, the forward op that made it."""
        by_id = self._recording.by_id
        placeholder = by_id.get(value.producer or "")
        if not (placeholder and placeholder.kind == "placeholder" and placeholder.forward_id):
            return None
        made = self._recording.origin(by_id[placeholder.forward_id].outputs[0], through=("view",))
        maker = by_id[made.producer or placeholder.forward_id]
        if maker.kind == "placeholder":
            return None
        return {"id": maker.id, "call": maker.call.name, "module": maker.call.module}

    def _computed_gradient(self, node: Node) -> str | None:
        """The name of the tensor whose gradient this op of backward computes."""
        if node.kind != "op" or node.call.phase != "backward" or not node.outputs:
            return None
        owner = self._gradients.owner(node, node.outputs[0])
        return label(owner, self._recording) if owner else None

    def _value(self, value: Value) -> int:
        return self._values.setdefault(value, len(self._values))

    def _value_data(self, value: Value) -> dict[str, Any]:
        origin = self._recording.origin(value)
        return lean(
            dtype=value.dtype,
            shape="×".join(map(str, value.shape)) or "scalar",
            name=origin.name or ("" if origin.producer else origin.role),
            producer=self._index.get(value.producer or ""),
            savedBy=self._saver(self._recording.origin(value, through=("view",))),
            low=rounded(value.low),
            high=rounded(value.high),
            typical=rounded(value.typical),
            flushed=value.flushed or None,
            saturated=value.saturated or None,
            nonfinite=value.nonfinite or None,
        )

    def _site(self, site: Site | None) -> int | None:
        return None if site is None else self._sites.setdefault(site, len(self._sites))

    def _file_data(self, file: str) -> dict[str, Any]:
        source = self._recording.sources.get(file)
        return {
            "path": file,
            "label": source.label if source else file,
            "lines": source.lines if source else {},
            "installed": bool(_INSTALLED.search(file)),
        }
