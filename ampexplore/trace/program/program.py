"""The user's code, and how to run it again without a trace."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from ...errors import StaleCapture
from ...model.graph import Site
from ...model.recording import Settings
from ..autocast.kernels import AutocastKernels
from ..compiled.compile_options import CompileOptions
from ..internals import ranks
from ..internals.compat import rare_garbage_collection
from ..internals.ops import Args, Kwargs
from .fingerprint import Fingerprint
from .global_state import GlobalState
from .names import Names
from .run import Run
from .undo import Undo

ONE_AT_A_TIME = threading.Lock()


@contextmanager
def only_capture() -> Iterator[None]:
    """A capture patches torch for the whole process."""
    if not ONE_AT_A_TIME.acquire(blocking=False):
        raise RuntimeError("Another capture is running in this process. Captures cannot nest or overlap.")
    try:
        with rare_garbage_collection():
            yield
    finally:
        ONE_AT_A_TIME.release()


class Program:
    """A callable with its arguments and settings. Every run starts from the same random state."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
        names: Names,
        settings: Settings,
        loss: Callable[[Any], Any] | None,
        site: Site | None,
    ) -> None:
        self.fn, self.args, self.kwargs, self.names = fn, args, kwargs, names
        self.settings, self.loss, self.site = settings, loss, site
        self.was_compiled = False  # The user gave the result of torch.compile, and `fn` is what it wraps.
        self.compile_options = CompileOptions()
        self.forward_ids: dict[tuple[str, ...], list[list[str | None]]] = {}  # See StepCollector.
        self._global_state = GlobalState(settings.device)
        self._prepare: Callable[[Undo], None] | None = None
        self._fingerprint: Fingerprint | None = None

    def variant(self, **settings: Any) -> Program:
        """The same code, inputs and random state under other settings."""
        other = copy.copy(self)
        other.settings = replace(self.settings, **settings)
        return other

    def note_form(self) -> None:
        self._fingerprint = Fingerprint(self.names)

    def form_has_changed(self) -> bool:
        return self._fingerprint is not None and self._fingerprint.form != Fingerprint(self.names).form

    def check_fresh(self) -> None:
        """Raise unless the weights and inputs are those that were captured."""
        if self._fingerprint and (change := self._fingerprint.difference(Fingerprint(self.names))):
            raise StaleCapture(f"{change} since this capture was made. Capture again.")

    @contextmanager
    def isolated(self) -> Iterator[Run]:
        """Set torch up for one run; afterwards, undo all that the run did."""
        with only_capture(), ExitStack() as stack:
            undo, kernels = Undo(), AutocastKernels(self.settings)
            stack.enter_context(self._global_state.applied())
            stack.enter_context(ranks.alone(self.names.modules(), (tensor for _, tensor in self.names.tensors())))
            stack.callback(undo.restore)
            for thing in (*self.names.modules(), *(tensor for _, tensor in self.names.tensors())):
                undo.keep(thing)
            if self._prepare:
                self._prepare(undo)
            stack.enter_context(kernels.installed())
            yield Run(self, undo, kernels)
            self._prepare = self._prepare or undo.rehearsal()
