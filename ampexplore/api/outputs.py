"""HTML that needs no kernel: the report, and a notebook's outputs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..errors import TorchTooDifferent, resting_on_torch
from ..model.destination import check_destination, write_whole
from ..view import findings, report, text
from ..view.flags import Reword
from ..view.markup import Html, tag
from .captured import Captured, quoted
from .decomposition import decompose_all

# A frame cannot see the notebook's theme, but takes its `color-scheme` for the system's.
_THEME = Html("""<style>
:is([data-jp-theme-light=true], .vscode-light) iframe[title=ampexplore] { color-scheme: light; }
:is([data-jp-theme-light=false], .vscode-dark) iframe[title=ampexplore] { color-scheme: dark; }
</style>""")
# Where a widget has lost its kernel, JupyterLab writes "Error displaying widget". The verdict above it says more.
_NO_DEAD_WIDGET = Html("""<style>
.jp-OutputArea-child:has(.ampexplore-verdict) + * .jp-OutputArea-output.jupyter-widgets:not(:has(*)) { display: none; }
</style>""")


def write_report(
    run: Captured,
    path: str | os.PathLike[str],
    names: Iterable[str] | str | None = None,
    source: bool = True,
    reword: Reword = str,
) -> Path:
    destination = check_destination(path)
    return write_whole(destination, page(run, names, source, reword).encode("utf-8", "backslashreplace"))


def page(run: Captured, names: Iterable[str] | str | None = None, source: bool = True, reword: Reword = str) -> str:
    """The report, after capturing the stages and the decompositions that it shows."""
    if names is None:
        names = list(run.recording.stages)
        if run.program:
            from ..recorder import stages

            names += stages.usual(run.program)
    if isinstance(names, str):
        names = [names]
    wanted = [run.checked(name) for name in names]
    if not wanted:
        raise ValueError(f"stages= is empty. Choose among {quoted(run.stages)}.")
    shown = tuple(run.stage(name).name for name in run.stages if name in wanted)
    with suppress(TorchTooDifferent), resting_on_torch("decompose()"):
        decompose_all(run)
    return report.page(run.recording, shown, source, reword)


def verdict_output(run: Captured, name: str) -> dict[str, str]:
    """A widget hides the element of this class name for as long as it lives."""
    verdict = report.verdict(run.recording, findings.shown(run.recording))
    hint = tag("p", tag("i", "The explorer needs a running kernel. Run the cell again to open it."))
    return _output(run, tag("div", verdict, hint, _NO_DEAD_WIDGET, class_=f"ampexplore-verdict {name}"))


def static_output(run: Captured) -> dict[str, str]:
    """A frame survives when a trusted notebook is opened again, and the verdict even when it is not trusted."""
    frame = tag(
        "iframe",
        sandbox="allow-scripts allow-downloads",
        title="ampexplore",
        style="width:100%;height:780px;border:1px solid #8886",
        srcdoc=page(run),
    )
    found = findings.shown(run.recording)
    verdict = tag("details", tag("summary", found.headline()), report.verdict(run.recording, found))
    return _output(run, tag("div", frame, verdict, _THEME))


def _output(run: Captured, markup: str) -> dict[str, str]:
    return {"text/html": markup, "text/plain": text.summary(run.recording, run.stages)}
