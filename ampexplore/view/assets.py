"""The viewer's files, joined into one script: a widget's module cannot import its neighbours."""

from __future__ import annotations

import json
import re
from functools import cache
from importlib import resources

_MODULES = ("dom", "data", "layout", "graph", "flow", "details", "remarks", "app")


def _read(name: str) -> str:
    return resources.files(__package__).joinpath("static").joinpath(name).read_text(encoding="utf-8")


@cache
def script() -> str:
    """Defines `render({model, el})`. The style is in it, since it goes into a shadow root."""
    joined = "\n".join(_read(f"{name}.js") for name in _MODULES)
    joined = re.sub(r"^import .*?;\n|^export ", "", joined, flags=re.MULTILINE | re.DOTALL)
    return f"const STYLE = {json.dumps(_read('viewer.css'))};\n{joined}"


def report_script() -> str:
    return f"{script()}\n{_read('report.js')}"


@cache
def palette() -> dict[str, str]:
    """The light theme's colour for each family of dtypes."""
    return dict(re.findall(r"--(b?float\d+|int|bool): (#\w{6})", _read("viewer.css").partition(".dark")[0]))
