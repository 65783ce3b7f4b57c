"""Some files of the user's, opened for edits that are run and then handed over as a diff."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from ..model.graph import Site
from ..model.recording import Recording
from ..runtime.program.program import Program
from .editor import CannotEdit, Editor
from .hunks import hunks_of
from .probe import probe
from .source import Proposal, SourceFile
from .swap import CannotRun, LiveCode

_MOST_HUNKS = 6


class SourceChange(NamedTuple):
    """A proposal as the `texts` of the files, and as a diff. `folder` is where to apply it, if not the working one."""

    proposal: Proposal
    texts: dict[str, str]
    diff: str
    folder: str | None


class Workspace:
    """`editors` has those of the files that can be edited. If there are any, making it runs the code once.

    A workspace can be opened `within` another whose edit is in place. Its diffs then hold both edits.
    The editors know the values in the functions that ran an op themselves, and in those at `also`.
    """

    def __init__(
        self,
        program: Program,
        recording: Recording,
        files: Iterable[str],
        within: Workspace | None = None,
        also: Iterable[Site] = (),
    ) -> None:
        self._saved: dict[str, SourceFile] = dict(within._saved) if within else {}
        self._live: dict[str, LiveCode] = within._as_edited() if within else {}
        self._in_place: dict[str, str] = {}
        for file in dict.fromkeys(files):
            source = None if file in self._live else SourceFile.read(file, recording.sources.get(file))
            if source and (live := LiveCode.find(source, program.is_taped)):
                self._saved[file], self._live[file] = source, live
        self.editors: dict[str, Editor] = {}
        if self._live:
            with suppress(CannotRun):
                seen = probe(program, recording, self._live.values(), also)
                self.editors = {file: Editor(live.source, seen) for file, live in self._live.items()}

    def changes(self, proposals: Iterable[Proposal], most: int) -> Iterator[SourceChange]:
        """Those of the first proposals that can be made, and that differ from each other."""
        diffs: set[str] = set()
        for proposal in proposals:
            try:
                change = self._change(proposal, self._texts(proposal))
            except CannotEdit:
                continue
            if change.diff not in diffs:
                diffs.add(change.diff)
                yield change
            if len(diffs) == most:
                return

    def optional_hunks(self, change: SourceChange) -> list[tuple[str, int]]:
        """The hunks that `without` can leave out, by file and number."""
        return [
            (file, number)
            for file, text in change.texts.items()
            for number, hunk in enumerate(hunks_of(self._saved[file].text, text))
            if hunk.is_optional
        ][:_MOST_HUNKS]

    def without(self, change: SourceChange, left_out: list[tuple[str, int]]) -> SourceChange | None:
        """None if nothing would be left of the change."""
        texts = {}
        for file, text in change.texts.items():
            hunks = enumerate(hunks_of(self._saved[file].text, text))
            texts[file] = "".join(hunk.old if (file, number) in left_out else hunk.new for number, hunk in hunks)
        try:
            return self._change(change.proposal, texts)
        except CannotEdit:
            return None

    def before_the_edit(self, site: Site) -> Site | None:
        """Where a line was without the edit that is in place. None for a line that the edit has written."""
        if site.file not in self._in_place:
            return site
        line = self._live[site.file].source.own_line(self._in_place[site.file], site.line)
        return Site(site.file, line) if line else None

    def _texts(self, proposal: Proposal) -> dict[str, str]:
        texts = {}
        for file, editor in self.editors.items():
            text = editor.source.edited([*editor.missing_import(proposal.edits), *proposal.edits])
            if text is None:
                raise CannotEdit
            if text != editor.source.text:
                texts[file] = text
        if not texts:
            raise CannotEdit
        return texts

    def _change(self, proposal: Proposal, texts: dict[str, str]) -> SourceChange:
        final = {file: live.source.text for file, live in self._live.items()} | texts
        changed = [source for file, source in self._saved.items() if final[file] != source.text]
        diffs, folders = [source.diff(final[source.file]) for source in changed], {source.folder for source in changed}
        if not all(diffs) or len(folders) != 1:
            raise CannotEdit
        return SourceChange(
            proposal, final, "".join(filter(None, diffs)), str(folder) if (folder := folders.pop()) else None
        )

    def _as_edited(self) -> dict[str, LiveCode]:
        edited = {file: self._live[file].reading(text) for file, text in self._in_place.items()}
        return self._live | edited

    @contextmanager
    def edited(self, change: SourceChange) -> Iterator[None]:
        """Within the block, the live functions have the edited code. Raises `CannotRun` if they cannot."""
        texts = {file: text for file, text in change.texts.items() if text != self._live[file].source.text}
        with ExitStack() as stack:
            for file, text in texts.items():
                stack.enter_context(self._live[file].edited(text))
            stack.callback(self._in_place.clear)
            self._in_place.update(texts)
            yield
