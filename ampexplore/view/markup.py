"""HTML and SVG elements. This is the one place where text is escaped for a page.

A plain `str` is always text. Only an `Html` is taken for markup, and whatever is done to one as a string, such as `+`,
gives a plain `str` again. So a mistake shows tags on the page, and never runs a user's text.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from html import escape
from typing import Any

_WITHOUT_END = ("br", "col", "hr", "img")


class Html(str):
    """Markup that is safe to show. Make one by hand only from a constant."""

    __slots__ = ()


Content = str | None | Iterable["Content"]


def tag(name: str, /, *children: Content, **attributes: str | float | None) -> Html:
    """Make an element, as in `tag("text", "loss", text_anchor="end", class_="label")`.

    An attribute that is None or False is left out, and so is a child that is None.
    """
    opening = [name]
    for key, value in attributes.items():
        attribute = key.rstrip("_").replace("_", "-")
        if value is True:
            opening.append(attribute)
        elif value is not None and value is not False:
            opening.append(f'{attribute}="{escape(str(value))}"')
    closing = "" if name in _WITHOUT_END else f"</{name}>"
    return Html(f"<{' '.join(opening)}>{joined(children)}{closing}")


def joined(content: Content) -> Html:
    """Join markup and text into one piece of markup."""
    if content is None:
        return Html()
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(escape(content))
    return Html("".join(joined(part) for part in content))


def filled(template: str, **parts: Content) -> Html:
    """Fill in the fields of a constant template, as `str.format` does."""
    return Html(template.format(**{name: joined(part) for name, part in parts.items()}))


def script_data(data: Any) -> Html:
    """Write JSON for the inside of a `script` element, which no text in it can end."""
    return Html(json.dumps(data).replace("<", "\\u003c"))
