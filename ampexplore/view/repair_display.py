"""A repair as a display: its verdict, its call sites, its notes, and how to apply it."""

from __future__ import annotations

import ast

from ..analysis import checks
from ..analysis.accuracy import line_of
from ..model.recording import Recording
from ..model.repair import SavedRepair
from .display import Code, DisplayBlock, Either, Headline, Paragraph, Table, mono, with_code

_MOST_ROWS = 30


def blocks(repair: SavedRepair, recording: Recording) -> list[DisplayBlock]:
    """For a user who holds the `Repair`. Text names its attributes, where HTML has room to show them."""
    in_text: list[DisplayBlock] = []
    in_html: list[DisplayBlock] = []
    if repair.sites:
        source = "`code`" if repair.shown_code == repair.code else "`code_for(name)` with your model's name"
        in_text.append(Paragraph(f"Run it repaired under `apply()`, or paste {source}."))
    if repair.patch:
        in_text += [Paragraph("Or apply `patch`, which has been run too:"), Code(repair.patch.rstrip("\n"))]
        in_html += [Paragraph("A patch of your source:"), Code(repair.patch, is_patch=True)]
    if repair.sites:
        in_html += [Paragraph("Code to paste, which needs only torch:"), Code(repair.shown_code)]
    return [*_what_was_found(repair, recording), Either(in_text, in_html)]


def blocks_for_the_command(repair: SavedRepair, recording: Recording) -> list[DisplayBlock]:
    """For a user who has no `Repair` to ask for its code."""
    shown = _what_was_found(repair, recording)
    if not repair.sites:
        return shown
    findings = checks.findings(recording)
    if findings and findings[0].patch:
        # That patch has a margin, and two for one fault would leave the user to choose.
        shown.append(Paragraph("The fix to apply is the finding's patch."))
    elif repair.patch:
        shown += [Paragraph("Apply this patch, which has been run:"), Code(repair.patch, is_patch=True)]
    elif ast.parse(repair.code).body:
        shown += [Paragraph("Paste this after the model has been made:"), Code(repair.code)]
    return shown


def _what_was_found(repair: SavedRepair, recording: Recording) -> list[DisplayBlock]:
    verdict, *remarks = repair.notes or [""]
    shown: list[DisplayBlock] = [Headline(verdict)]
    if repair.sites:
        rows = [[mono(cell) for cell in row] for row in _rows(repair, recording)]
        shown.append(Either(in_text=[Table(rows)], in_html=[Table(rows, ("module", "call", "where", "line"))]))
    shown += [Paragraph(with_code(remark)) for remark in remarks]
    return shown


def _rows(repair: SavedRepair, recording: Recording) -> list[tuple[str, str, str, str]]:
    rows = []
    for site in repair.sites[:_MOST_ROWS]:
        rows.append((site.module, site.call, recording.place(line_of(site)), recording.code(line_of(site))))
    if len(repair.sites) > _MOST_ROWS:
        rows.append((f"and {len(repair.sites) - _MOST_ROWS} more", "", "", ""))
    return rows
