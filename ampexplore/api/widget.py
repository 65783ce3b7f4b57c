"""The explorer in a notebook."""

from __future__ import annotations

import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anywidget
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display

from .. import progress
from ..model.dtypes import HALVES
from ..model.recording import MODES, RULES, Settings
from ..view import assets, payload
from ..view.findings import shown
from .captured import Captured
from .diff import Diff, side
from .outputs import verdict_output

_WAITING = "Waiting for the running cell"


class Explorer(anywidget.AnyWidget):
    """`stage`, `view` and `selected` (a node's id, or "") can be read, set, observed and linked.

    Attributes:
        capture: the capture on show. Changing a setting in the explorer makes a new one.
        result: what its Accuracy, Repair or Compare button last gave.
    """

    _esm = assets.script() + "\nexport default { render };\n"

    stage = traitlets.Unicode("eager").tag(sync=True)
    view = traitlets.Enum(["graph", "flow", "decomposition", "source", "table", "result"], "graph").tag(sync=True)
    selected = traitlets.Unicode("").tag(sync=True)
    _head = traitlets.Dict().tag(sync=True)
    _packs = traitlets.Dict().tag(sync=True)  # The first picture. The viewer asks for the rest by message.
    _result = traitlets.Dict().tag(sync=True)
    _progress = traitlets.Unicode("").tag(sync=True)
    _trouble = traitlets.Unicode("").tag(sync=True)

    def __init__(self, capture: Any, stage: str, view: str, alone: bool) -> None:
        self.capture, self._alone = capture, alone
        self.result: Any = None
        self._previous: Captured | None = None
        self._edition = 0
        self._stopping = False
        self._verdict_name = f"ampexplore-verdict-{uuid.uuid4().hex}"
        self._verdicts: list[DisplayHandle] = []
        super().__init__(_head=self._make_head(), _packs=_first_pack(self._run, stage), stage=stage, view=view)
        self.on_msg(self._receive)
        if shell := get_ipython():
            shell.events.register("post_run_cell", self._catch_up)

    @property
    def _run(self) -> Captured:
        return self.capture._captured

    def close(self) -> None:
        if (shell := get_ipython()) and self._catch_up in shell.events.callbacks["post_run_cell"]:
            shell.events.unregister("post_run_cell", self._catch_up)
        super().close()

    def _ipython_display_(self) -> None:
        """A widget is dead in a notebook that is opened again, so the verdict is an output of its own."""
        verdict = verdict_output(self._run, self._verdict_name)
        self._verdicts.append(display(verdict, raw=True, display_id=True))
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display({**data, "text/plain": "The explorer needs a running kernel."}, metadata=metadata, raw=True)

    @traitlets.validate("stage")
    def _check_stage(self, proposal: Any) -> str:
        if proposal.value not in self.capture.stages:
            raise traitlets.TraitError(f"There is no stage {proposal.value!r}. Choose among {self.capture.stages}.")
        return proposal.value

    @traitlets.validate("selected")
    def _check_selected(self, proposal: Any) -> str:
        if proposal.value and proposal.value not in self._run.recording.by_id:
            raise traitlets.TraitError(f"No node has the id {proposal.value!r}. See the id column of table().")
        return proposal.value

    @traitlets.observe("selected")
    def _follow_selection(self, _: Any) -> None:
        """A view of one stage stays there, and marks the node's counterpart."""
        recording = self._run.recording
        if (node := recording.by_id.get(self.selected)) and not self._alone:
            self.stage = next(stage.name for stage in recording.stages.values() if node in stage.nodes)

    def _make_head(self) -> dict[str, Any]:
        run = self._run
        settings, self._shown = run.recording.settings, _measurements(run)
        can_rerun = run.program is not None and not self._alone
        works = ["diagnose", "accuracy", "repair"] if can_rerun and not settings.fake else []
        return payload.head(run.recording, shown(run.recording), run.stages) | {
            "alone": self._alone,
            "edition": self._edition,
            "verdict": self._verdict_name,
            "choices": _choices(settings) if can_rerun else [],
            "waiting": _WAITING,
            "works": [*works, *(["compare"] if self._previous else [])],
        }

    def _receive(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        if "stop" in message:
            self._stopping = True
        elif "work" in message:
            self._when_idle(lambda: self._work(message["work"], message.get("settings", {})))
        elif message["key"].partition("/")[2].partition("/")[0] in self._run.recording.stages:
            self._answer(message["key"])
        else:
            self._when_idle(lambda: self._answer(message["key"], self._prepare))

    def _when_idle(self, task: Callable[[], None]) -> None:
        loop = getattr(getattr(get_ipython(), "kernel", None), "io_loop", None)
        self._stopping = False
        if loop is None or threading.current_thread() is threading.main_thread():
            task()
        else:
            # JupyterLab may deliver clicks on another thread, where a rerun could meet a running cell.
            self._progress = _WAITING
            loop.add_callback(task)

    def _answer(self, key: str, prepare: Callable[[str], str] = str) -> None:
        try:
            self.send({"key": key, "pack": payload.pack(self._run.recording, prepare(key))})
        except (Exception, KeyboardInterrupt) as error:
            self.send({"key": key, "error": _described(error)})

    def _prepare(self, key: str) -> str:
        """Run what a part of the data needs, and give the part's key."""
        kind, name = key.split("/")[:2]
        with self._working("Decomposing" if kind == "trees" else f"Capturing {name}"):
            if kind == "trees":
                self.capture.decompose(name)
                return kind
            self._run.stage(name)
            self._head = self._make_head()
        return key

    def _work(self, name: str, settings: dict[str, str]) -> None:
        self._trouble = ""
        try:
            with self._working("Capturing" if name == "change" else f"Running {name}"):
                if name == "change":
                    self._show(self._run.again(**settings))
                elif name == "diagnose":
                    self.capture.diagnose()
                else:
                    self._keep_result(name)
            self._renew()
        except (Exception, KeyboardInterrupt) as error:
            self._trouble = _described(error)

    def _catch_up(self, _: Any = None) -> None:
        """A cell may have called `diagnose` or `accuracy`."""
        if any(then is not now for then, now in zip(self._shown, _measurements(self._run), strict=True)):
            self._renew()

    def _renew(self) -> None:
        self._head = self._make_head()
        for handle in self._verdicts:
            handle.update(verdict_output(self._run, self._verdict_name), raw=True)

    def _show(self, run: Captured) -> None:
        packs = _first_pack(run, "eager")
        self._previous, self.capture, self._edition = self._run, type(self.capture)(run), self._edition + 1
        with self.hold_sync():
            self._head, self._packs, self._result = self._make_head(), packs, {}
            self.stage, self.selected, self.view = "eager", "", "graph" if self.view == "result" else self.view

    def _keep_result(self, name: str) -> None:
        if name == "accuracy":
            self.result = self.capture.accuracy()
            self._result = {"title": "Accuracy"}  # The viewer lists the sites itself, so that they can be picked.
        elif name == "compare" and self._previous:
            self.result = Diff(side(self._previous), side(self._run))
            self._result = {"title": "Comparison", "html": self.result._repr_html_()}
        else:
            self.result = self.capture.repair()
            self._result = {"title": "Repair", "html": self.result._repr_html_()}
        self.view = "result"

    @contextmanager
    def _working(self, doing: str) -> Iterator[None]:
        """Shows progress, and lets the work be interrupted."""

        def report(step: str) -> None:
            if self._stopping:
                self._stopping = False
                raise KeyboardInterrupt
            self._progress = step

        # Between cells, the kernel ignores interrupts.
        is_main = threading.current_thread() is threading.main_thread()
        handler = signal.signal(signal.SIGINT, signal.default_int_handler) if is_main else None
        try:
            report(doing)
            with progress.sent_to(report):
                yield
        finally:
            if handler is not None:
                signal.signal(signal.SIGINT, handler)
            self._progress = ""


def _first_pack(run: Captured, stage: str) -> dict[str, str]:
    return {f"stage/{stage}": payload.pack(run.recording, f"stage/{stage}")}


def _measurements(run: Captured) -> tuple[object, ...]:
    return run.recording.diagnosis, run.recording.accuracy


def _choices(settings: Settings) -> list[Any]:
    """Each setting with its value, and the names and titles of those that it could have."""
    possible = RULES if settings.device == "cpu" else (settings.rules,)
    rules = [(name, f"{name.upper()} rules{'' if name == settings.device else ' (imitated)'}") for name in possible]
    dtypes = [(name, name) for name in HALVES] if settings.autocast else [(settings.dtype, "own autocast")]
    return [
        ("dtype", settings.dtype, dtypes),
        ("mode", settings.mode, [(name, name) for name in MODES]),
        ("rules", settings.rules, rules),
    ]


def _described(error: BaseException) -> str:
    return "Stopped." if isinstance(error, KeyboardInterrupt) else f"{type(error).__name__}: {error}"
