"""The form in which a result is shown: a list of blocks, which becomes both plain text and HTML.

A view says what there is to show, as in `[Headline("2 errors"), Section("overflow", [Paragraph(message)])]`, and
`as_text` and `as_html` decide how it looks. Each string in a block is plain text, so it may come from the user.

The HTML has no script and no style sheet, and its colours suit a light page and a dark one. So it works in a report,
in the explorer, and in a notebook that is not trusted or has no kernel.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from .markup import Html, filled, joined, tag

WIDTH = 100
RULE = "1px solid #88888866"
MONO = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:12px;"
MUTED = "opacity:.75;"

Tone = Literal["error", "warning", "note"]
_TONES = {"error": "#d1242f", "warning": "#bf8700", "note": "#8d949e"}
_PATCH_COLOURS = {"-": "rgba(209,36,47,.18)", "+": "rgba(26,127,55,.2)"}
_SPACED = "margin:6px 0;"
_CODE = f"{_SPACED}padding:6px 8px;background:rgba(127,127,127,.12);border-radius:4px;white-space:pre-wrap"
_CELL = "text-align:left;vertical-align:top;padding:2px 16px 2px 0"
# Without these classes, Jupyter would typeset what lies between two dollar signs.
_NO_MATH = "tex2jax_ignore mathjax_ignore"

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>{title} · ampexplore</title>
</head>
<body style="max-width:1200px;margin:24px auto;padding:0 16px;font:14px/1.5 system-ui,sans-serif">
<h1 style="font-size:17px">{title}</h1>
{body}
</body>
</html>
"""


def as_text(blocks: Iterable[DisplayBlock], width: int = WIDTH) -> str:
    """For a terminal."""
    return "\n".join(as_lines(blocks, width))


def as_lines(blocks: Iterable[DisplayBlock], width: int = WIDTH) -> list[str]:
    return list(_lines(blocks, Margins("", width)))


def as_html(blocks: Iterable[DisplayBlock]) -> Html:
    """For a notebook, or for a part of a page."""
    return tag("div", _html(blocks), class_=_NO_MATH, style="line-height:1.45")


def as_page(title: str, blocks: Iterable[DisplayBlock]) -> Html:
    """A file of its own, which needs neither Python nor a network."""
    return filled(_PAGE, title=title, body=as_html(blocks))


def wrapped(text: str, first: str = "", rest: str | None = None, width: int = WIDTH) -> str:
    """Wrap text for a terminal, after the indent `first` and then `rest`. Paths and names of ops are never split."""
    later = first if rest is None else rest
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )


# Within a line


@dataclass(frozen=True, slots=True)
class Span:
    """Words that look different in HTML. Make one with the functions below."""

    text: str
    markup: Html


Words = str | Span | Sequence["Words"]


def strong(text: str, tone: Tone | None = None) -> Span:
    return Span(text, tag("b", text, style=f"color:{_TONES[tone]}" if tone else None))


def muted(text: str) -> Span:
    return Span(text, tag("span", text, style=MUTED))


def mono(text: str) -> Span:
    return Span(text, tag("code", text))


def pill(text: str, colour: str) -> Span:
    style = f"{MONO}font-weight:bold;padding:1px 6px;border-radius:4px;color:#fff;background-color:{colour}"
    return Span(text, tag("span", text, style=style))


def with_code(sentence: str) -> Span:
    """A sentence in which what stands in backticks is code."""
    pieces = sentence.split("`")
    return Span(sentence, joined(tag("code", piece) if index % 2 else piece for index, piece in enumerate(pieces)))


def spelt(in_text: str, in_html: Words) -> Span:
    """Words that a terminal has in another way than a page, or not at all."""
    return Span(in_text, marked_up(in_html))


def separated(parts: Iterable[Words], separator: Words) -> Words:
    words: list[Words] = []
    for part in parts:
        words += [separator, part]
    return words[1:]


def plain(words: Words) -> str:
    if isinstance(words, str):
        return words
    if isinstance(words, Span):
        return words.text
    return "".join(map(plain, words))


def marked_up(words: Words) -> Html:
    if isinstance(words, str):
        return joined(words)
    if isinstance(words, Span):
        return words.markup
    return joined(map(marked_up, words))


# Blocks


@dataclass(frozen=True, slots=True)
class Margins:
    """Where the lines of plain text begin and end."""

    indent: str
    width: int

    def indented(self, columns: int) -> Margins:
        return Margins(self.indent + " " * columns, self.width)

    def wrap(self, text: str, hang: int = 0) -> str:
        return wrapped(text, self.indent, self.indent + " " * hang, self.width)


class DisplayBlock(Protocol):
    def lines(self, margins: Margins) -> Iterable[str]: ...

    def html(self) -> Html: ...


def _lines(blocks: Iterable[DisplayBlock], margins: Margins) -> Iterator[str]:
    for block in blocks:
        yield from block.lines(margins)


def _html(blocks: Iterable[DisplayBlock]) -> Html:
    return joined(block.html() for block in blocks)


def _edge(tone: Tone) -> str:
    return f"border-left:3px solid {_TONES[tone]};padding:2px 10px;"


@dataclass(frozen=True, slots=True)
class Headline:
    """The verdict. With a `tone`, it has a coloured edge."""

    words: Words
    tone: Tone | None = None

    def lines(self, margins: Margins) -> Iterator[str]:
        yield margins.wrap(plain(self.words))

    def html(self) -> Html:
        edge = _edge(self.tone) if self.tone else ""
        return tag("p", tag("b", marked_up(self.words)), style=_SPACED + edge)


@dataclass(frozen=True, slots=True)
class Paragraph:
    """Sentences. As text they are wrapped, and the lines after the first are indented by `hang`."""

    words: Words
    hang: int = 0

    def lines(self, margins: Margins) -> Iterator[str]:
        yield margins.wrap(plain(self.words), self.hang)

    def html(self) -> Html:
        return tag("p", marked_up(self.words), style=_SPACED)


@dataclass(frozen=True, slots=True)
class Line:
    """Words that stay on one line of text however long it is, such as a place with its code."""

    words: Words

    def lines(self, margins: Margins) -> Iterator[str]:
        yield (margins.indent + plain(self.words)).rstrip()

    def html(self) -> Html:
        return tag("div", marked_up(self.words))


@dataclass(frozen=True, slots=True)
class Code:
    """Source, or a unified diff. As text each line follows `prefix`; without one, the source is left as it is."""

    source: str
    prefix: str = ""
    is_patch: bool = False

    def lines(self, margins: Margins) -> Iterator[str]:
        start = margins.indent + self.prefix
        if not start:
            yield self.source
            return
        for line in self.source.splitlines():
            yield (start + line).rstrip()

    def html(self) -> Html:
        return tag("pre", map(self._coloured, self.source.splitlines(keepends=True)), style=_CODE)

    def _coloured(self, line: str) -> str:
        names_a_file = line.startswith(("--- a/", "+++ b/"))
        colour = _PATCH_COLOURS.get(line[0])
        if self.is_patch and colour and not names_a_file:
            return tag("span", line, style=f"background:{colour}")
        return line


@dataclass(frozen=True, slots=True)
class Bullets:
    """A list of sentences under a title, for what is of second rank."""

    title: str
    items: Sequence[Words]

    def lines(self, margins: Margins) -> Iterator[str]:
        yield margins.indent + self.title
        for item in self.items:
            yield wrapped(plain(item), margins.indent + "  - ", margins.indent + "    ", margins.width)

    def html(self) -> Html:
        items = [tag("li", marked_up(item)) for item in self.items]
        return tag("div", self.title, tag("ul", items, style="margin:0"), style=_SPACED + MUTED)


@dataclass(frozen=True, slots=True)
class Table:
    """Rows of cells. As text it is indented, and a column with nothing in it takes no room."""

    rows: Sequence[Sequence[Words]]
    header: Sequence[str] = ()

    def lines(self, margins: Margins) -> Iterator[str]:
        rows = [self.header] if self.header else []
        rows += [[plain(cell) for cell in row] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width]
            yield f"{margins.indent}  {'  '.join(cells)}".rstrip()

    def html(self) -> Html:
        rows = [[tag("th", name, style=_CELL) for name in self.header]] if self.header else []
        rows += [[tag("td", marked_up(cell), style=_CELL) for cell in row] for row in self.rows]
        return tag("table", [tag("tr", cells) for cells in rows])


@dataclass(frozen=True, slots=True)
class Section:
    """One item of several, such as a finding: a line, and indented under it all that belongs to it."""

    heading: Words
    blocks: Sequence[DisplayBlock]
    tone: Tone = "note"
    indent: int = 2

    def lines(self, margins: Margins) -> Iterator[str]:
        yield from Line(self.heading).lines(margins)
        yield from _lines(self.blocks, margins.indented(self.indent))

    def html(self) -> Html:
        style = f"{_edge(self.tone)}margin:10px 0;max-width:70em"
        return tag("div", Line(self.heading).html(), _html(self.blocks), style=style)


@dataclass(frozen=True, slots=True)
class Folded:
    """Blocks that open with a click on the title. Text cannot fold, so it has the blocks alone."""

    title: str
    blocks: Sequence[DisplayBlock]
    is_open: bool = False

    def lines(self, margins: Margins) -> Iterator[str]:
        return _lines(self.blocks, margins)

    def html(self) -> Html:
        return tag("details", tag("summary", self.title, style="cursor:pointer"), _html(self.blocks), open=self.is_open)


@dataclass(frozen=True, slots=True)
class Figure:
    """A plot, or other markup that `tag` has made. Text leaves it out."""

    markup: Html

    def lines(self, margins: Margins) -> Iterable[str]:
        return ()

    def html(self) -> Html:
        return joined(self.markup)


@dataclass(frozen=True, slots=True)
class Either:
    """Where a terminal and a page need different blocks."""

    in_text: Sequence[DisplayBlock] = ()
    in_html: Sequence[DisplayBlock] = ()

    def lines(self, margins: Margins) -> Iterator[str]:
        return _lines(self.in_text, margins)

    def html(self) -> Html:
        return _html(self.in_html)


@dataclass(frozen=True, slots=True)
class Blank:
    """An empty line of text. HTML has margins instead."""

    def lines(self, margins: Margins) -> Iterator[str]:
        yield ""

    def html(self) -> Html:
        return Html()
