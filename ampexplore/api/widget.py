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
from ..analysis import checks
from ..model.dtypes import HALVES
from ..model.recording import MODES, RULES, Settings
from ..view import assets, payload
from ..view.findings import shown, verdict
from ..view.markup import tag
from .captured import Captured
from .comparison import compared
from .diff import Diff, side
from .outputs import verdict_output

_VIEWS = ("graph", "flow", "decomposition", "source", "table", "cost", "result")


class Explorer(anywidget.AnyWidget):
    """`stage`, `view` and `selected` (a node's id, or "") can be read, set, observed and linked.

    Attributes:
        capture: the capture on show. Changing a setting in the explorer makes a new one.
        result: what its Accuracy, Repair or Compare button last gave.
    """

    _esm = assets.script() + "\nexport default { render };\n"

    stage = traitlets.Unicode("eager").tag(sync=True)
    view = traitlets.Enum(_VIEWS, "graph").tag(sync=True)
    selected = traitlets.Unicode("").tag(sync=True)
    _head = traitlets.Dict().tag(sync=True)
    _packs = traitlets.Dict().tag(sync=True)  # The first picture. The viewer asks for the rest by message.
    _result = traitlets.Unicode("").tag(sync=True)  # Which one the view "result" shows.
    _progress = traitlets.Unicode("").tag(sync=True)

    def __init__(self, capture: Any, stage: str, view: str, alone: bool) -> None:
        self.capture = capture
        self._alone = alone
        self.result: Any = None
        self._previous: Captured | None = None
        self._comparison: dict[str, dict[str, str]] = {}
        self._edition = 0
        self._stopping = False
        self._name = f"ampexplore-{uuid.uuid4().hex}"
        self._verdicts: list[tuple[DisplayHandle, Captured]] = []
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
        """A widget is dead in a notebook that is opened again, so the verdict is an output of its own.

        It stays that of the cell's capture, whatever settings are tried afterwards.
        """
        handle = display(verdict_output(self._run, self._name), raw=True, display_id=True)
        self._verdicts += [(handle, self._run)] if handle else []
        self._shown = self._measurements()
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
        settings = run.recording.settings
        self._shown = self._measurements()
        can_rerun = run.program is not None and not self._alone
        works = ["diagnose", "accuracy", "repair"] if can_rerun and not settings.fake else []
        head = payload.head(run.recording, shown(run.recording), run.stages)
        return head | {
            "alone": self._alone,
            "edition": self._edition,
            "name": self._name,
            "choices": _choices(settings) if can_rerun and not settings.recorded else [],
            "results": head["results"] | self._comparison,
            "tolerance": run.recording.plan.tolerance if can_rerun and run.plan_again and run.recording.plan else None,
            "works": [*works, *(["compare"] if self._previous else [])],
        }

    def _receive(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        """Every message but "stop" has a key, and gets one answer under it."""
        key = message.get("key", "")
        if "stop" in message:
            self._stopping = True
        elif key == "turn":
            self._when_idle(key, lambda: None)
        elif key == "work":
            self._when_idle(key, lambda: self._work(message["work"], message.get("settings", {})))
        elif key.partition("/")[2].partition("/")[0] in self._run.recording.stages:
            self._answer(key, lambda: payload.pack(self._run.recording, key))
        else:
            self._when_idle(key, lambda: payload.pack(self._run.recording, self._prepare(key)))

    def _when_idle(self, key: str, task: Callable[[], Any]) -> None:
        self._stopping = False
        when_idle(lambda: self._answer(key, task))

    def _answer(self, key: str, task: Callable[[], Any]) -> None:
        try:
            self.send({"key": key, "answer": task()})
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

    def _work(self, name: str, settings: dict[str, str]) -> dict[str, Any] | None:
        """Gives what must be said when it has ended, unless the view shows that."""
        notice: dict[str, Any] | None = None
        with self._working("Capturing" if name == "change" else f"Running {name}"):
            if name == "change":
                self._show(self._run.again(**settings))
                if warning := self._what_else_changed():
                    notice = {"text": warning, "isAlarm": True}
            elif name == "plan" and self._run.plan_again:
                self.result = self._run.plan_again(float(settings["tolerance"]))
                self._result = "Plan"
            elif name == "diagnose":
                found = self.capture.diagnose()
                notice = {"text": f"The diagnosis has ended. {verdict(found, checks.incomplete(self._run.recording))}."}
            else:
                self._keep_result(name)
        self._renew()
        return notice

    def _what_else_changed(self) -> str:
        """A warning, if a cell changed the weights or inputs between the last two captures."""
        before, now = (run and run.program and run.program.fingerprint for run in (self._previous, self._run))
        if before and now and (change := before.difference(now)):
            return f"{change} between the two captures, so what differs may not be due to the setting."
        return ""

    def _catch_up(self, _: Any = None) -> None:
        """A cell may have called `diagnose`, `accuracy`, `repair` or `plan`."""
        if any(then is not now for then, now in zip(self._shown, self._measurements(), strict=True)):
            self._renew()

    def _renew(self) -> None:
        self._head = self._make_head()
        for handle, run in self._verdicts:
            handle.update(verdict_output(run, self._name), raw=True)

    def _measurements(self) -> list[object]:
        recordings = [self._run.recording, *(run.recording for _, run in self._verdicts)]
        return [found for one in recordings for found in (one.diagnosis, one.accuracy, one.repair, one.plan)]

    def _show(self, run: Captured) -> None:
        packs = _first_pack(run, "eager")
        self._previous, self.capture, self._edition = self._run, type(self.capture)(run), self._edition + 1
        with self.hold_sync():
            self._comparison = {}
            self._head = self._make_head()
            self._packs = packs
            self.stage, self.selected, self.view = "eager", "", "graph" if self.view == "result" else self.view

    def _keep_result(self, name: str) -> None:
        title = {"accuracy": "Accuracy", "compare": "Comparison", "repair": "Repair"}[name]
        if name == "compare" and self._previous:
            self.result = Diff(side(self._previous), side(self._run))
            markup = _values_compared(self._previous, self._run) + self.result._repr_html_()
            self._comparison = {title: {"html": markup, "warning": self._what_else_changed()}}
        else:
            self.result = self.capture.accuracy() if name == "accuracy" else self.capture.repair()
        with self.hold_sync():
            self._head = self._make_head()
            self._result = title
            self.view = "result"
            if name == "accuracy":
                self.stage = "eager"  # Its sites are that stage's calls.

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


def when_idle(task: Callable[[], Any]) -> None:
    """Do what a click asks for between two cells. JupyterLab may deliver it on another thread, during one."""
    loop = getattr(getattr(get_ipython(), "kernel", None), "io_loop", None)
    if loop is None or threading.current_thread() is threading.main_thread():
        task()
    else:
        loop.add_callback(task)


def _values_compared(a: Captured, b: Captured) -> str:
    try:
        return compared(a, b)._repr_html_()
    except (ValueError, RuntimeError) as refusal:  # The dtypes can still be compared.
        return tag("p", f"The values were not compared. {refusal}")


def _first_pack(run: Captured, stage: str) -> dict[str, str]:
    return {f"stage/{stage}": payload.pack(run.recording, f"stage/{stage}")}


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
    if isinstance(error, KeyboardInterrupt):
        return "Stopped."
    # Our refusals are whole sentences. Other errors may make no sense without their class.
    return str(error) if isinstance(error, (RuntimeError, ValueError)) else f"{type(error).__name__}: {error}"
