"""The parts of an edit that can be taken back one at a time."""

from __future__ import annotations

import difflib
from typing import NamedTuple

from .source import lines_of


class Hunk(NamedTuple):
    """Some lines as they were and as edited. They are the same between the changes."""

    old: str
    new: str

    @property
    def is_optional(self) -> bool:
        """To take back a new line or an indentation could move other statements into a block, or out of one."""
        if self.old == self.new or not self.old:
            return False
        is_one_line = len(lines_of(self.old)) == len(lines_of(self.new)) == 1
        return not self.new or (is_one_line and _indent(self.old) == _indent(self.new))


def hunks_of(old: str, new: str) -> list[Hunk]:
    """Joined, they give both texts."""
    before, after, found = lines_of(old), lines_of(new), list[Hunk]()
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if kind == "replace" and end - start == new_end - new_start:
            found += map(Hunk, before[start:end], after[new_start:new_end])
        else:
            found.append(Hunk("".join(before[start:end]), "".join(after[new_start:new_end])))
    return found


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
