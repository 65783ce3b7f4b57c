"""What the viewer is sent. `static/data.js` reads it."""

from __future__ import annotations

import base64
import gzip
import json
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ..analysis import checks, words
from ..analysis.casts import LIST_TITLES, is_forced, label, listed_clause
from ..analysis.compute import ran_in
from ..analysis.gradients import Gradients
from ..model import dtypes
from ..model.accuracy import SiteError
from ..model.finding import Finding
from ..model.graph import WEIGHT_ROLES, Node, Site, Stage, Value
from ..model.recording import ID_PREFIXES, STAGE_TITLES, Recording
from . import (
    cost,
    decomposition,
    display,
    levels,
    magnitudes,
    plan,
    repair_display,
    table,
    torchao_code,
    trend,
    wording,
)
from .findings import fix_parts
from .outline import Pass, outline
from .rows import Row

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


def head(recording: Recording, findings: list[Finding], offered: tuple[str, ...]) -> dict[str, Any]:
    """What holds for all stages."""
    sites = recording.accuracy.sites if recording.accuracy else []
    return {
        "title": recording.title,
        "settings": wording.settings_line(recording),
        "torch": recording.torch_version,
        "notes": recording.notes,
        "step": recording.trend.step if recording.trend else None,
        "madeUpLoss": recording.made_up_loss,
        "incomplete": checks.incomplete(recording),
        "unchecked": checks.unchecked(recording),
        "stages": [
            {"name": n, "title": STAGE_TITLES[n], "prefix": ID_PREFIXES[n], "captured": n in recording.stages}
            for n in offered
        ],
        "findings": [_finding(recording, finding) for finding in findings],
        "isDiagnosed": bool(recording.diagnosis and recording.diagnosis.mixed),
        "results": _results(recording),
        "errorNotes": recording.accuracy.notes if recording.accuracy else [],
        "errors": [_site_error(site) for site in sites],
    }


def pack(recording: Recording, key: str) -> str:
    """One part of the data as gzipped JSON in base64: a tenth of the size, and no text that HTML could misread."""
    return packs(recording, [key])[key]


def packs(recording: Recording, keys: list[str]) -> dict[str, str]:
    """Several parts, which share the work of outlining a stage."""
    passes_of = lru_cache(1)(lambda name: outline(recording, recording.stages[name]))
    return {key: _packed(_part(recording, passes_of, *key.split("/"))) for key in keys}


def _packed(part: Any) -> str:
    text = json.dumps(part, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _part(recording: Recording, passes_of: Callable[[str], list[Pass]], kind: str, *names: str) -> Any:
    if kind == "trees":
        return decomposition.payload(recording)
    if kind == "cost":
        return cost.payload(recording)
    stage = recording.stages[names[0]]
    if kind == "table":
        return table.plain_columns(stage)
    passes = passes_of(stage.name)
    if kind == "stage":
        return _StageWriter(recording, stage).data(passes)
    return levels.levels(recording, passes) if kind == "levels" else levels.layout(recording, passes, names[1])


def _site_error(site: SiteError) -> dict[str, Any]:
    return _lean(
        nodes=site.nodes,
        share=_rounded(site.share),
        local=_rounded(site.local_error),
        spoils=site.local_error == math.inf,
        exceeds=site.headroom is not None and site.headroom < 1,
    )


def _results(recording: Recording) -> dict[str, dict[str, str]]:
    """Each has a tab. The viewer lists the sites of the accuracy itself, so that they can be picked."""
    results: dict[str, dict[str, str]] = {"Accuracy": {}} if recording.accuracy else {}
    if recording.trend:
        results["Steps before"] = {"html": display.as_html(trend.blocks(recording.trend))}
    if saved := recording.plan:
        code = torchao_code.source(saved, recording.settings.mode == "train")
        results["Plan"] = {"html": display.as_html(plan.blocks(saved, code))}
    if recording.repair:
        results["Repair"] = {"html": display.as_html(repair_display.blocks(recording.repair, recording))}
    return results


def _finding(recording: Recording, finding: Finding) -> dict[str, Any]:
    title, *rest = re.split(r"(?<=[^.\s]\.)\s+", finding.message, maxsplit=1)
    heading, advice, code = fix_parts(finding)
    return {
        "check": finding.check,
        "severity": finding.severity,
        "title": title,
        "rest": "".join(rest),
        "fix": advice,
        "code": finding.patch or code,  # A patch needs its last line end.
        "heading": heading,
        "confirmed": finding.confirmed,
        "place": ", called from ".join(map(recording.place, finding.sites)),
        "sites": finding.sites,
        "module": finding.module,
        "nodes": finding.nodes,
    }


def _rounded(number: float | None) -> float | None:
    """Digits that no view shows would be most of a report's size. JSON has no inf or NaN."""
    if number is None or not math.isfinite(number):
        return None
    short = float(f"{number:.0f}" if 100 <= abs(number) < 1e6 else f"{number:.3g}")
    return short if math.isfinite(short) else number


def _lean(**fields: Any) -> dict[str, Any]:
    """Leave out what is empty."""
    return {name: item for name, item in fields.items() if item or (item == 0 and item is not False)}


def _headline(one: Pass) -> str:
    tally = one.tally
    changed, calls = tally.total() - tally[""], words.count(tally.total(), "call")
    if failed := [leaf for row in one.rows if row.failed for leaf in row.leaves() if leaf.failed]:
        name = failed[-1].label
        return f"{name} raised" + ("" if name.endswith(one.name) else f" in {one.name}")
    return f"Precision changes at {changed:,} of {calls}" if changed else f"No change of precision in {calls}"


def _dtype_data(name: str) -> dict[str, Any]:
    row = dtypes.FORMATS.get(name)
    limits = {"largest": row.largest, "normal": row.normal, "vanishing": row.tiny / 2} if row else {}
    return {"short": dtypes.short(name), "family": dtypes.family(name), "bits": dtypes.bits(name), **limits}


def _kept_bytes(recording: Recording, stage: Stage) -> Counter[str]:
    """What each node keeps for backward. Parameters and buffers take no memory of their own."""
    kept: Counter[str] = Counter()
    for item in stage.kept:
        kept[item.node_id] += item.nbytes if item.role not in WEIGHT_ROLES else 0
    if stage.name == "aot_forward" and "aot_backward" in recording.stages:
        for node in recording.stages["aot_backward"].saved():
            kept[node.forward_id or ""] += node.outputs[0].nbytes or 0
    return kept


class _StageWriter:
    """Nodes refer to values and sites by index, and rows to nodes."""

    def __init__(self, recording: Recording, stage: Stage) -> None:
        self._recording, self._stage = recording, stage
        self._index = {node.id: index for index, node in enumerate(stage.nodes)}
        self._nonfinite = set(wording.nonfinite_results(stage))
        self._kept = _kept_bytes(recording, stage)
        self._gradients = Gradients(recording, stage)
        self._values: dict[Value, int] = {}
        self._sites: dict[Site, int] = {}
        self._files: dict[str, int] = {}

    def data(self, passes: list[Pass]) -> dict[str, Any]:
        recording, stage = self._recording, self._stage
        nodes = [self._node(node) for node in stage.nodes]
        data = {
            "name": stage.name,
            "notes": stage.notes,
            "failure": self._failure(),
            "breaks": [{"reason": item.reason, "site": self._site(item.site)} for item in stage.breaks],
            "format": magnitudes.measured_format(stage),
            "rangeLine": magnitudes.headline(recording, stage),
            "savedLine": wording.saved_line(stage),
            "saved": [self._saved(node) for node in stage.saved()],
            "passes": [self._pass(one) for one in passes],
            "nodes": nodes,
        }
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
        return _lean(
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
        return _lean(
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
            change=change and _lean(before=change.before, after=change.after, reason=change.reason, text=change.text),
            sides=row.sides,
            spans={dtype: list(map(_rounded, span)) for dtype, span in spans.items()},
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
        call, failure = node.call, self._stage.failure
        site, user_site = call.site, call.user_site
        if failure and failure.node_id == node.id and failure.site not in (None, site):
            # A Function's own Python has raised. Only in forward is the call's line one that led there.
            site, user_site = failure.site, user_site or (site if call.phase == "forward" else None)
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
        is_derivative = node.kind == "op" and node.call.phase == "backward" and node.outputs
        owner = self._gradients.owner(node, node.outputs[0]) if is_derivative else None
        return label(owner, self._recording) if owner else None

    def _value(self, value: Value) -> int:
        return self._values.setdefault(value, len(self._values))

    def _value_data(self, value: Value) -> dict[str, Any]:
        origin = self._recording.origin(value)
        return _lean(
            dtype=value.dtype,
            shape="×".join(map(str, value.shape)) or "scalar",
            name=origin.name or ("" if origin.producer else origin.role),
            producer=self._index.get(value.producer or ""),
            savedBy=self._saver(self._recording.origin(value, through=("view",))),
            low=_rounded(value.low),
            high=_rounded(value.high),
            typical=_rounded(value.typical),
            flushed=value.flushed or None,
            saturated=value.saturated or None,
            nonfinite=value.nonfinite or None,
        )

    def _site(self, site: Site | None) -> int | None:
        return None if site is None else self._sites.setdefault(site, len(self._sites))

    def _file_data(self, file: str) -> dict[str, Any]:
        source = self._recording.sources.get(file)
        label, lines = (source.label, source.lines) if source else (file, {})
        return {"path": file, "label": label, "lines": lines, "installed": bool(_INSTALLED.search(file))}
