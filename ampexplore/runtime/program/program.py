"""The user's code, and how to run it again without a trace."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ...errors import StaleCapture
from ...model.graph import Site
from ...model.recording import Settings
from ..autocast.kernels import AutocastKernels
from ..internals import ranks
from ..internals.ops import Args, Kwargs
from ..memory.room import Room
from .compile_options import CompileOptions
from .fingerprint import Fingerprint
from .global_state import GlobalState
from .interrupts import CleanUp
from .names import Names
from .objects import bound_to
from .refusals import Refusals
from .undo import Undo

Isolation = tuple[Undo, AutocastKernels]
ONE_AT_A_TIME = threading.Lock()


@contextmanager
def only_capture() -> Iterator[None]:
    """A capture patches torch for the whole process."""
    if not ONE_AT_A_TIME.acquire(blocking=False):
        raise RuntimeError("Another capture is running in this process. Captures cannot nest or overlap.")
    try:
        with _rare_garbage_collection():
            yield
    finally:
        ONE_AT_A_TIME.release()


class Leftovers(NamedTuple):
    tensors: list[torch.Tensor]
    gradients_of: list[torch.Tensor]


@dataclass(slots=True)
class History:
    """What earlier runs of a program leave for later ones.

    - `rehearsal`: prepares a run, which cannot be watched as closely, for what the first one touched.
    - `forward_ids`: for each outline of an autograd graph, the forward op of each node, each time that it ran.
    - `float32_run`: what `Reruns.keep` has left on the host.
    """

    rehearsal: Callable[[Undo], None] | None = None
    forward_ids: dict[tuple[str, ...], list[list[str | None]]] = field(default_factory=dict)
    float32_run: Any = None


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A callable with its arguments and settings. Every run starts from the same `global_state`.

    - `was_compiled`: the user gave the result of `torch.compile`, and `fn` is what it wraps.
    - `is_taped`: `fn` replays the calls of a recorded step, so it has no source to compile or to wrap.
    - `region`: entered around each run.
    - `fingerprint`: of the weights and inputs, once they have been captured.
    - `output_sample`: of what the captured run returned.
    """

    fn: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    names: Names
    settings: Settings
    loss: Callable[[Any], Any] | None
    site: Site | None
    global_state: GlobalState
    was_compiled: bool = False
    compile_options: CompileOptions = field(default_factory=CompileOptions)
    region: Callable[[], AbstractContextManager[None]] = nullcontext
    fingerprint: Fingerprint | None = None
    output_sample: dict[str, torch.Tensor] = field(default_factory=dict)
    history: History = field(default_factory=History)
    is_taped: bool = False
    room: Room = field(default_factory=Room)
    refusals: Refusals = field(default_factory=Refusals)

    def variant(self, **settings: Any) -> Program:
        """The same code, inputs and random state under other settings, and so with a history of its own."""
        return replace(self, settings=replace(self.settings, **settings), history=History(self.history.rehearsal))

    def arguments(self) -> tuple[Args, Kwargs]:
        return self.args, self.kwargs

    def fingerprinted(self) -> Program:
        return replace(self, fingerprint=Fingerprint(self.names))

    def form_has_changed(self) -> bool:
        return self.fingerprint is not None and self.fingerprint.form != Fingerprint(self.names).form

    def check_fresh(self) -> None:
        """Raise unless the weights and inputs are those that were captured."""
        try:
            change = self.fingerprint and self.fingerprint.difference(Fingerprint(self.names))
        except torch.OutOfMemoryError:  # A rerun will say so, or else make room and check that the step repeats.
            return
        if change:
            raise StaleCapture(f"{change} since this capture was made. Capture again.")

    def leftovers(self) -> Leftovers:
        """What earlier steps have left on the device, and no run of this one needs there."""
        if not self.room.was_tight_for_capture:
            return Leftovers([], [])
        return Leftovers([], [weight for module in self.names.modules() for weight in module.parameters()])

    @contextmanager
    def isolated(self) -> Iterator[Isolation]:
        """Set torch up for one run; afterwards, undo all that the run did."""
        with only_capture(), CleanUp() as stack:
            undo, kernels = Undo(self.room.stores_on_host), AutocastKernels(self.settings)
            stack.enter_context(self.global_state.applied())
            stack.enter_context(self.region())
            modules, tensors = list(self.names.modules()), [tensor for _, tensor in self.names.tensors()]
            stack.enter_context(ranks.alone(modules, tensors))
            stack.callback(undo.restore)
            given = [*modules, *tensors, *self.args, *self.kwargs.values(), *bound_to(self.fn)]
            undo.keep_at_start(given, code=[self.fn, self.loss, *modules])
            if self.history.rehearsal:
                self.history.rehearsal(undo)
            stack.enter_context(kernels.installed())
            yield undo, kernels
            self.history.rehearsal = self.history.rehearsal or undo.rehearsal()


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Recording makes many objects and no garbage, and would set the collector off every few ops."""
    before = gc.get_threshold()
    try:
        if before[0]:
            gc.set_threshold(max(before[0], 20_000), *before[1:])
        yield
    finally:
        gc.set_threshold(*before)
