"""Some files of the user's, opened for edits that are run and then handed over as a diff."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, TypeVar

from ...model.recording import Recording
from ..program.program import Program
from .editor import CannotEdit, Editor
from .probe import probe
from .source import Proposal, SourceFile
from .swap import CannotRun, LiveCode

Verdict = TypeVar("Verdict")


class Change(NamedTuple):
    """A proposal as a diff. `folder` is where to apply it, if not in the working folder."""

    proposal: Proposal
    diff: str
    folder: str | None


class Workspace:
    """`editors` has those of the files that can be edited. If there are any, making it runs the code once."""

    def __init__(self, program: Program, recording: Recording, files: Iterable[str]) -> None:
        sources = filter(None, (SourceFile.read(file, recording.sources.get(file)) for file in dict.fromkeys(files)))
        self._live = {source.file: live for source in sources if (live := LiveCode(source)).is_in_use}
        self.editors: dict[str, Editor] = {}
        if self._live:
            with suppress(CannotRun):
                seen = probe(program, recording, self._live.values())
                self.editors = {file: Editor(live.source, seen) for file, live in self._live.items()}

    def first_that_passes(
        self, proposals: Iterable[Proposal], judge: Callable[[Proposal], Verdict | None], most: int
    ) -> tuple[Change, Verdict] | None:
        """`judge` is called while the edited code is in place, for at most `most` different edits."""
        tried: set[str] = set()
        for proposal in proposals:
            with suppress(CannotEdit, CannotRun):
                texts = self._texts(proposal)
                change = self._change(proposal, texts)
                if change.diff not in tried:
                    tried.add(change.diff)
                    with self._edited(texts):
                        if verdict := judge(proposal):
                            return change, verdict
            if len(tried) >= most:
                break
        return None

    def _texts(self, proposal: Proposal) -> dict[str, str]:
        texts = {}
        for file, editor in self.editors.items():
            text = editor.source.edited([*editor.missing_import(proposal.edits), *proposal.edits])
            if text is None:
                raise CannotEdit
            if text != editor.source.text:
                texts[file] = text
        return texts

    def _change(self, proposal: Proposal, texts: dict[str, str]) -> Change:
        sources = [self.editors[file].source for file in texts]
        diffs, folders = [source.diff(texts[source.file]) for source in sources], {source.folder for source in sources}
        if not all(diffs) or len(folders) != 1:
            raise CannotEdit
        return Change(proposal, "".join(filter(None, diffs)), str(folder) if (folder := folders.pop()) else None)

    @contextmanager
    def _edited(self, texts: dict[str, str]) -> Iterator[None]:
        with ExitStack() as stack:
            for file, text in texts.items():
                stack.enter_context(self._live[file].edited(text))
            yield
