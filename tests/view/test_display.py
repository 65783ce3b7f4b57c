"""The form that becomes both text and HTML."""

import xml.etree.ElementTree as ET

from expecttest import assert_expected_inline

from ampexplore.view import display
from ampexplore.view.display import (
    Blank,
    Bullets,
    Code,
    Either,
    Figure,
    Folded,
    Headline,
    Line,
    Paragraph,
    Section,
    Table,
)
from ampexplore.view.markup import tag

TEXT = '<i title="a">&amp;'


def test_text_is_wrapped_and_indented_and_has_no_pictures():
    finding = [Code("y = x @ w", prefix="> "), Paragraph("then the sum overflows, and so do all later ones", hang=5)]
    blocks = [
        Headline("1 error"),
        Blank(),
        Section([display.strong("error"), " model.py:3"], finding),
        Folded("2 rows", [Table([("sum", "", "0.5"), ("softmax", "", "12")])]),
        Figure(tag("svg")),
        Either(in_text=[Line("see table(), which has a row for each call")], in_html=[Line("click")]),
        Bullets("Not checked:", ["The compiler, since the code is not compiled."]),
    ]
    assert_expected_inline(
        display.as_text(blocks, width=36),
        """\
1 error

error model.py:3
  > y = x @ w
  then the sum overflows, and so do
       all later ones
  sum      0.5
  softmax  12
see table(), which has a row for each call
Not checked:
  - The compiler, since the code is
    not compiled.""",
    )


def test_a_users_text_stays_text_wherever_it_is_put():
    spans = [display.strong(TEXT), display.muted(TEXT), display.mono(TEXT), display.pill(TEXT, "red")]
    blocks = [
        Headline(TEXT),
        Paragraph([*spans, display.with_code(f"{TEXT} `{TEXT}`")]),
        Section(TEXT, [Code(TEXT), Code(f"+{TEXT}", is_patch=True)]),
        Folded(TEXT, [Bullets(TEXT, [TEXT]), Table([[TEXT]], header=[TEXT])]),
        Figure(tag("svg", TEXT, aria_label=TEXT)),
    ]
    page = ET.fromstring(display.as_html(blocks))
    assert "".join(page.itertext()).count(TEXT) == 16
    assert page.find("svg").get("aria-label") == TEXT
    assert page.find(".//i") is None


def test_markup_that_was_edited_as_a_string_is_text_again():
    assert tag("p", tag("b", "x") + TEXT).count("<") == 2
