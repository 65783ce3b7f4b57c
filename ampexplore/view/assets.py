"""The viewer's files, joined into one script: a widget's module cannot import its neighbours."""

from __future__ import annotations

import json
import re
from functools import cache
from importlib import resources

_STYLES = ("viewer.css", "views.css", "decomposition.css")
RED = "#c5221f"
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|const) (\w+))", re.MULTILINE)


def read(name: str) -> str:
    return resources.files(__package__).joinpath("static").joinpath(name).read_text(encoding="utf-8")


def _join(name: str, joined: dict[str, str]) -> dict[str, str]:
    """Add a module after those that it imports, as a function that returns its exports."""
    if name not in joined:
        text = read(f"{name}.js")
        for _, needed in _IMPORT.findall(text):
            _join(needed, joined)
        exports = ", ".join(exported for _, exported in _EXPORT.findall(text))
        body = _EXPORT.sub(r"\1", _IMPORT.sub(r"const \1 = \2_js;", text))
        joined[name] = f"const {name}_js = (() => {{\n{body}return {{ {exports} }};\n}})();\n"
    return joined


@cache
def script() -> str:
    """Defines `render({model, el})`. The style is in it, since it goes into a shadow root."""
    style = json.dumps("".join(map(read, _STYLES)))
    return f"const STYLE = {style};\n{module('app', 'render')}"


@cache
def module(name: str, export: str) -> str:
    """Defines one export of a module."""
    return f"{''.join(_join(name, {}).values())}const {{ {export} }} = {name}_js;\n"


def report_script() -> str:
    return f"{script()}\n{read('report.js')}"


@cache
def palette() -> dict[str, str]:
    """The light theme's colour for each family of dtypes."""
    return dict(re.findall(r"--(b?float\d+|int|bool): (#\w{6})", read("viewer.css").partition(".dark")[0]))
