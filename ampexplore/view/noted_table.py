"""A pandas table that prints its notes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pandas as pd

from . import display


class NotedTable(pd.DataFrame):
    """A DataFrame that shows `attrs["notes"]` above itself. What is derived from it is a plain one."""

    def _note_blocks(self) -> list[display.DisplayBlock]:
        return [display.Paragraph(note) for note in self.attrs.get("notes", ())]

    def __repr__(self) -> str:
        return "\n".join([*display.as_lines(self._note_blocks()), super().__repr__()])

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()  # type: ignore[misc]
        if table is None:  # The user has turned pandas' HTML off.
            return None
        return display.as_html(self._note_blocks()) + table


def noted(table: pd.DataFrame, notes: Iterable[str], **attrs: Any) -> NotedTable:
    with_notes = NotedTable(table)
    with_notes.attrs.update(attrs, notes=list(notes))
    return with_notes
