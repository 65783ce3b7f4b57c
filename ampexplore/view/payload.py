"""What the viewer is sent. `static/data.js` reads it."""

from __future__ import annotations

import base64
import gzip
import json
from typing import Any

from ..model import dtypes
from ..model.graph import Node, Site, Stage, Value, principal
from ..model.recording import STAGE_TITLES, Recording
from . import wording
from .outline import Pass, Row, outline


def head(recording: Recording, offered: tuple[str, ...]) -> dict[str, Any]:
    return {
        "title": recording.title,
        "settings": wording.settings_line(recording),
        "torch": recording.torch_version,
        "notes": recording.notes,
        "stages": [{"name": name, "title": STAGE_TITLES[name]} for name in offered],
    }


def pack(recording: Recording, stage: Stage) -> str:
    """A stage as gzipped JSON in base64: a tenth of the size, and no text that HTML could misread."""
    text = json.dumps(_StageWriter(recording, stage).data(), separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _lean(**fields: Any) -> dict[str, Any]:
    """Leave out what is empty."""
    return {name: item for name, item in fields.items() if item or (item == 0 and item is not False)}


def _headline(one: Pass) -> str:
    tally = one.tally
    changed, calls = tally.total() - tally[""], wording.count(tally.total(), "call")
    if failed := [leaf for row in one.rows if row.failed for leaf in row.leaves() if leaf.failed]:
        return f"{failed[-1].label} raised in {one.name}"
    return f"Precision changes at {changed:,} of {calls}" if changed else f"No change of precision in {calls}"


class _StageWriter:
    """Nodes refer to values and sites by index, and rows to nodes."""

    def __init__(self, recording: Recording, stage: Stage) -> None:
        self._recording, self._stage = recording, stage
        self._index = {node.id: index for index, node in enumerate(stage.nodes)}
        self._nonfinite = set(wording.nonfinite_results(stage))
        self._values: dict[Value, int] = {}
        self._sites: dict[Site, int] = {}

    def data(self) -> dict[str, Any]:
        recording, stage = self._recording, self._stage
        data = {
            "name": stage.name,
            "status": stage.status,
            "notes": stage.notes,
            "failure": self._failure(),
            "breaks": [{"reason": item.reason, "site": self._site(item.site)} for item in stage.breaks],
            "savedLine": wording.saved_line(stage),
            "saved": [self._saved(node) for node in stage.saved()],
            "passes": [self._pass(one) for one in outline(recording, stage)],
            "nodes": [self._node(node) for node in stage.nodes],
        }
        names = {value.dtype for value in self._values}
        return data | {
            "values": [self._value_data(value) for value in self._values],
            "sites": [self._site_data(site) for site in self._sites],
            "dtypes": {
                n: {"short": dtypes.short(n), "family": dtypes.family(n), "bits": dtypes.bits(n)} for n in names
            },
        }

    def _failure(self) -> dict[str, Any] | None:
        failure = self._stage.failure
        if failure is None:
            return None
        node = self._recording.by_id.get(failure.node_id or "")
        return _lean(
            headline=wording.failure_headline(self._recording, self._stage),
            message=failure.message,
            code=self._recording.code(failure.site),
            operands=node and wording.failing_operands(self._recording, node),
            node=failure.node_id,
        )

    def _saved(self, node: Node) -> dict[str, Any]:
        nbytes = node.outputs[0].nbytes
        name = wording.saved_name(self._recording, node)
        return {
            "node": self._index[node.id],
            "name": name,
            "size": "" if nbytes is None else wording.size(nbytes),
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
        main = principal(row.nodes) if row.nodes else None
        return _lean(
            kind=row.kind,
            label=row.label,
            detail=row.detail,
            module=row.module,
            dtype=row.dtype,
            nodes=[self._index[node.id] for node in row.nodes],
            main=main and self._index[main.id],
            children=[self._row(child) for child in row.children],
            calls=row.tally.total() if row.children else None,
            change=change and _lean(before=change.before, after=change.after, reason=change.reason, text=change.text),
            sides=row.sides,
            nonfinite=not self._nonfinite.isdisjoint(row.nodes),
            casts=row.casts,
            quiet=row.quiet,
            opaque=row.opaque,
            failed=row.failed,
            open=row.open,
        )

    def _node(self, node: Node) -> dict[str, Any]:
        call = node.call
        roles = [wording.operand_name(self._recording, node, value) for value in node.inputs] if node.error else None
        return _lean(
            id=node.id,
            op=node.op,
            short=node.short_op,
            fx=node.name,
            kind=node.kind,
            call=call.name,
            phase=call.phase,
            module=call.module,
            group=call.group,
            site=self._site(call.site),
            userSite=self._site(call.user_site),
            ins=[self._value(value) for value in node.inputs],
            outs=[self._value(value) for value in node.outputs],
            after=[self._index[other] for other in node.after],
            autocast=node.autocast,
            reason=node.reason,
            why=node.why,
            reused=bool(node.reused),
            forward=node.forward_id,
            source=node.source_id,
            eager=node.eager_id,
            error=node.error,
            roles=roles,
        )

    def _value(self, value: Value) -> int:
        return self._values.setdefault(value, len(self._values))

    def _value_data(self, value: Value) -> dict[str, Any]:
        return _lean(
            dtype=value.dtype,
            shape="×".join(map(str, value.shape)) or "scalar",
            name=self._recording.origin(value).name,
            producer=self._index.get(value.producer or ""),
            range=None
            if value.low is None or value.high is None
            else f"{wording.number(value.low)} … {wording.number(value.high)}",
            nonfinite=value.nonfinite or None,
        )

    def _site(self, site: Site | None) -> int | None:
        return None if site is None else self._sites.setdefault(site, len(self._sites))

    def _site_data(self, site: Site) -> dict[str, Any]:
        source = self._recording.sources.get(site.file)
        numbers = [n for n in range(site.line - 2, site.line + 3) if source and n in source.lines]
        lines = [[number, source.lines[number]] for number in numbers] if source else []
        return {"place": self._recording.place(site), "file": site.file, "line": site.line, "lines": lines}
