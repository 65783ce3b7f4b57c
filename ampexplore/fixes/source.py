"""A file or notebook cell of the user's: its text as it is saved, its syntax tree, and diffs of it."""

from __future__ import annotations

import ast
import difflib
import io
import itertools
import json
import linecache
import os
import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..model.recording import Source
from ..runtime.internals import command, frames

Located = ast.expr | ast.stmt | ast.keyword
Kind = TypeVar("Kind", bound=ast.AST)

_BOM = "\ufeff"


class Edit(NamedTuple):
    """Put `text` in place of the characters from `start` up to `end`."""

    file: str
    start: int
    end: int
    text: str


@dataclass(frozen=True, slots=True)
class Proposal:
    """Edits that may mend a fault. `advice` says what they do, in a sentence.

    - `converts_only`: they change dtypes and nothing else.
    - `reorders`: the fault is there in float32 too, so the edited code is meant to compute something else.
    """

    advice: str
    edits: list[Edit]
    converts_only: bool = False
    reorders: bool = False


class SourceFile:
    """Edits replace spans of `text`, so all else stays as it was typed. `text` has the file's own line ends."""

    def __init__(self, file: str, text: str, encoding: str = "utf-8", label: str | None = None) -> None:
        self.file, self.text, self.lines = file, text, lines_of(text)
        self.tree = ast.parse(text, file)
        self._encoding, self._label = encoding, label
        self._starts = [0, *itertools.accumulate(map(len, self.lines))]
        self._parents = {child: parent for parent in ast.walk(self.tree) for child in ast.iter_child_nodes(parent)}

    @classmethod
    def read(cls, file: str, recorded: Source | None) -> SourceFile | None:
        """None for an installed package, and for a file that is gone or has changed since it was recorded."""
        if recorded is None or frames.owner(file) != "user":
            return None
        try:
            if (label := frames.label(file)) != os.path.basename(file) or not os.path.isfile(file):
                source = cls(file, "".join(linecache.getlines(file)), label=label)
            else:
                data = Path(file).read_bytes()
                encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
                source = cls(file, data.decode(encoding), encoding)
        except (OSError, SyntaxError, ValueError):
            return None
        has_bare_returns = re.search(r"\r(?!\n)", source.text)  # Python ends a line there, and git does not.
        return source if frames.digest(tuple(source.lines)) == recorded.digest and not has_bare_returns else None

    def with_text(self, text: str) -> SourceFile:
        return SourceFile(self.file, text, self._encoding, self._label)

    def own_line(self, text: str, line: int) -> int | None:
        """The number here of a line of an edited text, unless the edit has changed more than its indentation."""
        old, new = ([line.strip() for line in lines] for lines in (self.lines, lines_of(text)))
        blocks = difflib.SequenceMatcher(None, old, new).get_matching_blocks()
        return next((here + line - there for here, there, size in blocks if there < line <= there + size), None)

    def __contains__(self, node: ast.AST) -> bool:
        return node in self._parents

    def start(self, node: Located) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Located) -> int:
        return self._offset(last_line(node), node.end_col_offset or 0)

    def _offset(self, line: int, column: int) -> int:
        return self._starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode())

    def line_start(self, line: int) -> int:
        return self._starts[line - 1]

    def code(self, node: Located) -> str:
        return self.text[self.start(node) : self.end(node)]

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def around(self, node: ast.AST, *kinds: type[Kind]) -> Iterator[Kind]:
        """The nodes of these kinds that hold one, from the inside out."""
        outer = self.parent(node)
        while outer is not None:
            if isinstance(outer, kinds):
                yield outer
            outer = self.parent(outer)

    def edited(self, edits: Iterable[Edit]) -> str | None:
        """None if the edits overlap."""
        newline = "\r\n" if 2 * self.text.count("\r\n") > self.text.count("\n") else "\n"
        pieces, done = [], 0
        for edit in sorted((edit for edit in edits if edit.file == self.file), key=lambda edit: edit[1:3]):
            if edit.start < done:
                return None
            pieces += [self.text[done : edit.start], re.sub(r"\r?\n", newline, edit.text)]
            done = edit.end
        return "".join([*pieces, self.text[done:]])

    @property
    def folder(self) -> Path | None:
        """Where to apply a diff, if the file is outside the working folder, which `git apply` does not leave."""
        path = Path(self.file).resolve()
        return None if self._label or path.is_relative_to(command.working_folder()) else path.parent

    def diff(self, text: str) -> str | None:
        """A unified diff from this text to another. None if it would not match the file once written as UTF-8."""
        name = self._label or Path(self.file).resolve().relative_to(self.folder or command.working_folder()).as_posix()
        mark = _BOM if self._encoding == "utf-8-sig" else ""
        hunks = list(difflib.unified_diff(lines_of(mark + self.text), lines_of(mark + text)))[2:]
        body = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in hunks)
        if not (body.isascii() or self._encoding.startswith("utf-8")):
            return None
        return f"--- {_header(f'a/{name}')}\n+++ {_header(f'b/{name}')}\n{body}"


def lines_of(text: str) -> list[str]:
    """`splitlines` would split at form feeds too."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def last_line(node: Located) -> int:
    return node.end_lineno or node.lineno


def _header(path: str) -> str:
    if re.search(r'["\\\t\n]', path):
        return json.dumps(path, ensure_ascii=False)
    return f"{path}\t" if " " in path else path
