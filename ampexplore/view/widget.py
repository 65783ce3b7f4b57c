"""The explorer in a notebook."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import anywidget
import traitlets
from IPython.core.getipython import get_ipython

from .. import progress
from . import assets, payload

if TYPE_CHECKING:
    from .._capture import Capture


class Explorer(anywidget.AnyWidget):
    """`stage`, `view` ("graph" or "flow") and `selected` (a node's id, or "") can be read and set."""

    _esm = assets.script() + "\nexport default { render };\n"

    stage = traitlets.Unicode("eager").tag(sync=True)
    view = traitlets.Enum(["graph", "flow"], "graph").tag(sync=True)
    selected = traitlets.Unicode("").tag(sync=True)
    _head = traitlets.Dict().tag(sync=True)
    _packs = traitlets.Dict().tag(sync=True)
    _progress = traitlets.Unicode("").tag(sync=True)
    _trouble = traitlets.Unicode("").tag(sync=True)

    def __init__(self, run: Capture, stage: str, view: str, alone: bool) -> None:
        self._run = run
        recording, offered = self._recording, self._offered = run._recording, run.stages
        super().__init__(
            _head=payload.head(recording, offered) | {"alone": alone},
            _packs={stage: payload.pack(recording, recording.stages[stage])},
            stage=stage,
            view=view,
        )

    @traitlets.validate("stage")
    def _check_stage(self, proposal: Any) -> str:
        if proposal.value not in self._offered:
            raise traitlets.TraitError(f"There is no stage {proposal.value!r}. Choose among {self._offered}.")
        return proposal.value

    @traitlets.validate("selected")
    def _check_selected(self, proposal: Any) -> str:
        if proposal.value and proposal.value not in self._recording.by_id:
            raise traitlets.TraitError(f"No node has the id {proposal.value!r}. See the id column of table().")
        return proposal.value

    @traitlets.observe("selected")
    def _follow_selection(self, _: Any) -> None:
        if node := self._recording.by_id.get(self.selected):
            self.stage = next(stage.name for stage in self._recording.stages.values() if node in stage.nodes)

    @traitlets.observe("stage")
    def _load_when_safe(self, _: Any) -> None:
        if self.stage in self._packs:
            return
        loop = getattr(getattr(get_ipython(), "kernel", None), "io_loop", None)
        if loop is None or threading.current_thread() is threading.main_thread():
            self._load(self.stage)
        else:
            # JupyterLab delivers clicks on another thread, where a rerun could meet a running cell.
            self._progress = "waiting for the kernel"
            loop.add_callback(self._load, self.stage)

    def _load(self, name: str) -> None:
        self._trouble = ""
        try:
            with progress.sent_to(lambda doing: setattr(self, "_progress", doing)):
                stage = self._run._stage(name)
            self._packs = self._packs | {name: payload.pack(self._recording, stage)}
        except BaseException as error:
            self._trouble = f"{type(error).__name__}: {error}"
            raise
        finally:
            self._progress = ""
