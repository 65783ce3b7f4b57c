"""A copy of a recording with no source lines and no paths, for a report that is to be shared."""

from __future__ import annotations

import copy
import dataclasses
import re
from typing import Any

from ..model.evidence import Evidence
from ..model.finding import Finding
from ..model.graph import Site
from ..model.recording import Recording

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


def redacted(recording: Recording, findings: list[Finding]) -> tuple[Recording, list[Finding]]:
    """Every view is made from the copy, so none can show what it lacks."""
    diagnosis = recording.diagnosis and dataclasses.replace(recording.diagnosis, patches={})
    bare = dataclasses.replace(recording, sources={}, evidence=Evidence(), diagnosis=diagnosis)
    # After its first line, a fix is the user's code rewritten.
    advice = [dataclasses.replace(finding, fix=finding.fix.partition("\n")[0], patch=None) for finding in findings]
    return _Redactor(recording).copy((bare, advice))


class _Redactor:
    def __init__(self, recording: Recording) -> None:
        lines = {line.strip() for source in recording.sources.values() for line in source.lines.values()}
        code = (line for line in lines if len(line) >= _SHORTEST_CODE and not _NAME.fullmatch(line))
        self._code = sorted(code, key=len, reverse=True)
        files = {name for file, source in recording.sources.items() for name in (file, source.label)}
        names = "|".join(map(re.escape, sorted(files, key=len, reverse=True))) or "(?!)"
        self._place = re.compile(rf"( at)? ?(?<!\w)(?:{names})(?::\d+|(?!\w))")
        self._texts: dict[str, str] = {}
        self._copies: dict[int, Any] = {}

    def copy(self, thing: Any) -> Any:
        if isinstance(thing, str):
            if thing not in self._texts:
                self._texts[thing] = self._text(thing)
            return self._texts[thing]
        if isinstance(thing, Site):
            return None
        if isinstance(thing, dict):
            return {key: self.copy(item) for key, item in thing.items()}
        if isinstance(thing, (list, tuple)):
            return getattr(thing, "_make", type(thing))(map(self.copy, thing))
        if not dataclasses.is_dataclass(thing):
            return thing
        if id(thing) not in self._copies:
            twin = self._copies[id(thing)] = copy.copy(thing)
            for field in dataclasses.fields(thing):
                item = _PLACE_FIELDS.get(field.name, getattr(thing, field.name))
                object.__setattr__(twin, field.name, self.copy(item))
        return self._copies[id(thing)]

    def _text(self, text: str) -> str:
        if _NAME.fullmatch(text):
            return _HIDDEN if self._place.fullmatch(text) else text
        text = _FRAME.sub(_HIDDEN, text)
        text = self._place.sub(lambda match: "" if match[1] else f" {_HIDDEN}", text)
        for line in self._code:
            text = text.replace(line, _HIDDEN)
        return _PATH.sub(_HIDDEN, _QUOTED_CODE.sub(self._quotation, text))

    def _quotation(self, match: re.Match[str]) -> str:
        is_source = not _NAME.fullmatch(match[1]) and any(match[1] in line for line in self._code)
        return _HIDDEN if is_source else match[0]
