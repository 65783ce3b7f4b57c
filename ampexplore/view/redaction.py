"""A copy of a recording with no source lines, paths or local names, for a report that is to be shared."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from ..analysis import casts, checks
from ..model.accuracy import CallSite
from ..model.evidence import Evidence
from ..model.finding import Diagnosis, Finding
from ..model.graph import WEIGHT_ROLES, Site
from ..model.recording import Recording
from ..model.trend import Sample

_HIDDEN = "…"
_SHORTEST_CODE = 6
_PLACE_FIELDS = dict.fromkeys(("file", "line", "user_file", "user_line"))
_FRAME = re.compile(r'File "[^"\n]*", line \d+[^\n]*(\n {2,}(?!\s*File ")[^\n]*)*')
_PATH = re.compile(
    r"""(?<=['"])(?:~?/|[A-Za-z]:\\)[^'"\n]+(?=['"])"""  # In quotes it may hold spaces.
    r"""|(?<![\w/<:.)\]])(?:~?/|\.\.?/|[A-Za-z]:\\)[\w.][^\s'"`,;)]*"""
    r"""|[\w./\\-]*\w\.(?:py|ipynb)\b(?::\d+)?"""
)
_QUOTED_CODE = re.compile(r"`([^`\n]+)`")
_NAME = re.compile(r"[\w.]+")
_PLAIN_TITLE = re.compile(r"[\w.<>, -]*")  # Any other is the expression that a magic was given.
_COMMENT = re.compile(r"^ *#.*\n", re.MULTILINE)
_TRACED_BY_DYNAMO = ("dynamo", "compiled_autograd")  # Their nodes are named after variables.


def redacted(recording: Recording) -> tuple[Recording, list[Finding]]:
    """The copy and its findings. Every view is made from these, so none can show what they lack."""
    nameless = _copied(recording, str)
    _hide_variables(nameless)
    diagnosis = nameless.diagnosis and _without_diffs(nameless.diagnosis)
    bare = dataclasses.replace(nameless, sources={}, evidence=copy.copy(nameless.evidence), diagnosis=diagnosis)
    # A fix that was worked out with no source at hand can hold none of it.
    fixes = {(finding.check, finding.nodes): finding for finding in checks.findings(bare)}
    bare.evidence = Evidence()
    redactor = _Redactor(recording)
    shared, findings = _copied((bare, checks.findings(nameless)), cache(redactor.text), keeps_places=False)
    for finding in findings:
        plain = fixes.get((finding.check, finding.nodes))
        finding.fix, finding.confirmed = map(
            redactor.without_places, (plain.fix, plain.confirmed) if plain else ("", "")
        )
        finding.patch = None
    if shared.repair and recording.repair:
        shared.repair.pieces = tuple(_COMMENT.sub("", piece) for piece in recording.repair.pieces)
        shared.repair.own_code = ""
        shared.repair.patch = None
    if not _PLAIN_TITLE.fullmatch(recording.title):
        shared.title = "an expression"
    return shared, findings


def _without_diffs(diagnosis: Diagnosis) -> Diagnosis:
    """A patch is source, but what it does and what its run showed can be told."""
    patches = {
        key: dataclasses.replace(
            patch, diff="", advice=f"{patch.advice} The patch is left out of this report.", folder=None
        )
        for key, patch in diagnosis.patches.items()
    }
    return dataclasses.replace(diagnosis, patches=patches)


def _hide_variables(recording: Recording) -> None:
    """Number the tensors that are no weights, and word the sentences about them again."""
    nodes = recording.by_id.values()
    named = [value for value in dict.fromkeys(v for n in nodes for v in (*n.inputs, *n.outputs)) if value.name]
    weights = {value.name for value in named if value.role in WEIGHT_ROLES}
    aliases: dict[str, str] = {}
    for value in named:
        name = value.name.removesuffix(".grad")
        if name not in weights:
            alias = aliases.setdefault(name, f"input {len(aliases) + 1}")
            value.name = "" if value.role == "gradient" and name == value.name else alias + value.name[len(name) :]
    variables = dict(aliases)
    for stage in recording.stages.values():
        for node in stage.nodes if stage.name in _TRACED_BY_DYNAMO else ():
            if node.name.rstrip("_0123456789") not in (node.call.name, node.short_op):
                variables.setdefault(node.name, _HIDDEN)
            node.name = ""
        casts.explain(stage, recording)
    # These were worded while the code ran.
    for stage in recording.stages.values():
        if stage.name != "eager":
            parts = (stage.notes, stage.breaks, stage.failure)
            stage.notes, stage.breaks, stage.failure = _copied(parts, _replacer(variables))
    recording.accuracy, recording.diagnosis = _copied((recording.accuracy, recording.diagnosis), _replacer(aliases))


def _replacer(names: dict[str, str]) -> Callable[[str], str]:
    """For sentences. A name of one or two letters gives nothing away, and may be a word of the sentence."""
    telling = sorted((name for name in names if len(name) > 2), key=len, reverse=True)
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, telling)) or '(?!)'})(?!\w)")
    return lambda text: pattern.sub(lambda match: names[match[0]], text) if " " in text else text


def _copied(original: Any, reword: Callable[[str], str], keeps_places: bool = True) -> Any:
    """A deep copy in which each text has been through `reword`."""
    copies: dict[int, Any] = {}
    blanks = {} if keeps_places else _PLACE_FIELDS

    def visit(thing: Any) -> Any:
        if isinstance(thing, str):
            return reword(thing)
        if isinstance(thing, Site) and not keeps_places:
            return None
        if isinstance(thing, (CallSite, Sample)) and not keeps_places:
            thing = thing._replace(file=None, line=None)
        if isinstance(thing, dict):
            return {key: visit(item) for key, item in thing.items()}
        if isinstance(thing, (list, tuple)):
            return getattr(thing, "_make", type(thing))(map(visit, thing))
        if not dataclasses.is_dataclass(thing):
            return thing
        if id(thing) not in copies:
            twin = copies[id(thing)] = copy.copy(thing)
            for field in dataclasses.fields(thing):
                object.__setattr__(twin, field.name, visit(blanks.get(field.name, getattr(thing, field.name))))
        return copies[id(thing)]

    return visit(original)


class _Redactor:
    def __init__(self, recording: Recording) -> None:
        lines = {line.strip() for source in recording.sources.values() for line in source.lines.values()}
        code = (line for line in lines if len(line) >= _SHORTEST_CODE and not _NAME.fullmatch(line))
        self._code = sorted(code, key=len, reverse=True)
        files = {name for file, source in recording.sources.items() for name in (file, source.label)}
        names = "|".join(map(re.escape, sorted(files, key=len, reverse=True))) or "(?!)"
        self._place = re.compile(rf"( at)? ?(?<!\w)(?:{names})(?::\d+|(?!\w))")

    def text(self, text: str) -> str:
        if _NAME.fullmatch(text):
            return _HIDDEN if self._place.fullmatch(text) else text
        text = _FRAME.sub(_HIDDEN, text)
        for line in self._code:
            text = text.replace(line, _HIDDEN)
        return self.without_places(_QUOTED_CODE.sub(self._quotation, text))

    def without_places(self, text: str) -> str:
        return _PATH.sub(_HIDDEN, self._place.sub(lambda match: "" if match[1] else f" {_HIDDEN}", text))

    def _quotation(self, match: re.Match[str]) -> str:
        is_source = not _NAME.fullmatch(match[1]) and any(match[1] in line for line in self._code)
        return _HIDDEN if is_source else match[0]
