"""The matrix of an op's check in a notebook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import anywidget
import ipywidgets
import traitlets

from ..view import assets
from .widget import when_idle


class Matrix(anywidget.AnyWidget):
    """Sends the condition of each cell that is clicked."""

    _esm = assets.module("matrix", "renderWidget") + "export default { render: renderWidget };\n"
    _markup = traitlets.Unicode().tag(sync=True)


class OpExplorer(ipywidgets.VBox):
    """The matrix, and below it the explorer on one run. Setting `condition` does what a click does.

    Attributes:
        explorer: the explorer on show, or None.
    """

    condition = traitlets.Unicode("")

    def __init__(self, markup: str, explorer_of: Callable[[str], Any]) -> None:
        self.explorer: Any = None
        self._explorer_of = explorer_of
        self._matrix, self._status = Matrix(_markup=markup), ipywidgets.Label()
        super().__init__([self._matrix, self._status])
        self._matrix.on_msg(self._receive)

    def _receive(self, _: Any, message: dict[str, str], buffers: Any) -> None:
        when_idle(lambda: setattr(self, "condition", message["condition"]))

    @traitlets.observe("condition")
    def _open(self, _: Any) -> None:
        if self.explorer:
            self.explorer.close()
        self.explorer, self.children = None, [self._matrix, self._status]
        self._status.value = f"Capturing {self.condition}…"
        try:
            self.explorer = self._explorer_of(self.condition)
        except (RuntimeError, ValueError) as refusal:
            self._status.value = str(refusal)
            return
        self._status.value = ""
        self.children = [self._matrix, self.explorer]
