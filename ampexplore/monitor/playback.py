"""Makes the calls of a tape again, each as if from its own line."""

from __future__ import annotations

import builtins
import enum
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import nn

from ..fixes import swap
from ..model.graph import Site
from ..model.recording import Settings
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.structures import map_tensors
from ..runtime.program.global_state import autocast_nesting
from ..runtime.program.names import Names
from ..runtime.program.program import Program
from .kept_objects import set_for_now
from .rewound_program import RewoundProgram
from .statements import Edits
from .tape import Entry, Frame, Slot, Statement, Tape, given_by

_SWITCHES = (bool, int, float, str, NoneType, enum.Enum, torch.dtype, FunctionType, MethodType, partial)
_ABSENT = object()


def program_of(tape: Tape, names: Names, settings: Settings, site: Site | None, with_update: bool) -> Program:
    """A program that makes the tape's calls again, from its rewind.

    Without the update, it ends with the last backward pass, or with a loss that the loop has dropped.
    """
    entries = list(tape.entries)
    if not with_update and (passes := [index for index, entry in enumerate(entries) if entry.kind == "backward"]):
        entries = entries[: max(passes[-1] + 1, tape.judged_up_to)]
    names.reachable += [("model", root) for root in tape.rewind.roots if not any(root is m for m in names.modules())]
    playback = Playback(tape, entries)

    def step() -> Any:
        return playback()

    return RewoundProgram(step, (), {}, names, settings, None, site, tape.start, rewind=tape.rewind, is_taped=True)


def losses_in(results: Any) -> list[torch.Tensor]:
    """Of what a program of a tape has returned."""
    return [tensor for name, tensor in (results or {}).items() if name.startswith("loss")]


def has_losses_of(tape: Tape, run: Any) -> bool:
    """Compiled code rounds in other places, and runs uncompiled in a replay."""
    again, tolerance = losses_in(run.output), 0.25 if run.recording.uses_compile else 0.01
    pairs = zip((loss for _, loss in tape.losses), again, strict=False)
    return len(again) == len(tape.losses) and all(
        torch.allclose(one.float(), two.float(), tolerance, 0, equal_nan=True) for one, two in pairs
    )


class Playback:
    def __init__(self, tape: Tape, entries: list[Entry]) -> None:
        self._entries, self._results, self._listings = entries, tape.results(recorded=False), tape.listings
        self._switches = _switches_of(entries)
        self._last_use: dict[Slot, int] = {}
        for index, entry in enumerate(entries):
            uses = entry.arguments, entry.statement and entry.statement.variables
            map_tensors(partial(self._note_use, index), uses, 4, kind=Slot)
        map_tensors(partial(self._note_use, len(entries)), self._results, kind=Slot)

    def __call__(self) -> Any:
        """A tensor is dropped after its last use, as the loop's variables would drop it."""
        values: dict[Slot, torch.Tensor] = {}
        edits, nesting = self._edits(), autocast_nesting()
        runners: dict[Statement, Callable[[], Any] | None] = {}
        with ExitStack() as stack:
            for index, entry in enumerate(self._entries):
                for table, name, setting in self._switches.get(entry, ()):
                    set_for_now(stack, table, name, setting)
                if entry.frames and (place := entry.frames[-1]).file in edits:
                    edits[place.file].reach(place.line)
                if (statement := entry.statement) and statement.file in edits and statement not in runners:
                    variables = map_tensors(values.get, statement.variables, 0, lambda _: True, kind=Slot)
                    runners[statement] = edits[statement.file].runner(statement, variables)
                runner = runners.get(statement) if statement else None
                if entry.kind == "region" and entry.arguments[0] and autocast_nesting() <= nesting:
                    torch.autocast_increment_nesting()  # The step began within this region.
                if runner and statement and entry is statement.last:
                    with self._keeping_results_of_modules(statement, values):
                        _keep(values, entry, given_by(entry.kind, _made(entry, runner), ()), is_whole=False)
                elif not runner:
                    args, kwargs = _filled(entry.arguments, values)
                    result = _made(entry, _from(entry.frames, partial(entry.fn, *args, **kwargs)))
                    _keep(values, entry, given_by(entry.kind, result, (args, kwargs)), is_whole=True)
                    del args, kwargs, result
                for slot in [slot for slot in values if self._last_use.get(slot, 0) <= index]:
                    del values[slot]
        return {name: values[slot] for name, slot in self._results.items() if isinstance(slot, Slot) and slot in values}

    @contextmanager
    def _keeping_results_of_modules(self, statement: Statement, values: dict[Slot, torch.Tensor]) -> Iterator[None]:
        """The model's output is compared too, although no variable holds it in `loss = criterion(model(x), y)`."""
        calls = [entry for entry in self._entries if entry.statement is statement and isinstance(entry.fn, nn.Module)]

        def keep(module: nn.Module, _: Any, result: Any) -> None:
            if entry := next((entry for entry in calls if entry.fn is module), None):
                calls.remove(entry)
                _keep(values, entry, given_by(entry.kind, result, ()), is_whole=False)

        with ExitStack() as stack:
            for module in {entry.fn for entry in calls if isinstance(entry.fn, nn.Module)}:
                stack.enter_context(module.register_forward_hook(keep))
            yield

    def _note_use(self, index: int, slot: Any) -> Any:
        self._last_use[slot] = index
        return slot

    def _edits(self) -> dict[str, Edits]:
        taped = [entry.statement for entry in self._entries if entry.statement]
        files = {statement.file for statement in taped} & swap.in_place.keys()
        return {file: Edits(file, self._listings[file], [s for s in taped if s.file == file]) for file in files}


def _switches_of(entries: list[Entry]) -> dict[Entry, list[tuple[dict[str, Any], str, Any]]]:
    """For each call, the attributes of modules that the loop had set for it, such as an adapter that is off.

    One that never changed is left alone, since a fix may replace it. Tensors are the replay's own to set.
    """
    changing: set[tuple[int, str]] = set()
    for entry in entries:
        for part, then in entry.attributes:
            now = vars(part)
            changing |= {(id(part), name) for name, thing in then.items() if thing is not now.get(name, _ABSENT)}
    return {
        entry: [
            (vars(part), name, thing)
            for part, then in entry.attributes
            for name, thing in then.items()
            if (name == "training" or (id(part), name) in changing) and _is_switch(thing)
        ]
        for entry in entries
        if entry.attributes
    }


def _is_switch(thing: Any) -> bool:
    if type(thing) in (list, tuple):
        return bool(thing) and all(map(_is_switch, thing))
    return isinstance(thing, _SWITCHES)


def _filled(template: Any, values: dict[Slot, torch.Tensor]) -> Any:
    """Backward must not run into the graph of a tensor that was made before the step."""

    def value(thing: Any) -> torch.Tensor:
        if isinstance(thing, Slot):
            return values[thing]
        with unobserved():
            return thing if thing.grad_fn is None else thing.detach().requires_grad_()

    return map_tensors(value, template, 3, lambda _: True, kind=(Slot, torch.Tensor))


def _made(entry: Entry, call: Callable[[], Any]) -> Any:
    if entry.kind == "region":  # Leaving inference mode would undo what it sets.
        return call()
    if entry.random:
        entry.random.set_generators()
    with ExitStack() as stack:
        if entry.in_inference != torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(entry.in_inference))
        stack.enter_context(torch.set_grad_enabled(entry.grad_enabled))
        return call()


def _keep(values: dict[Slot, torch.Tensor], entry: Entry, tensors: list[torch.Tensor], is_whole: bool) -> None:
    """A call that raised when it was taped has made nothing."""
    if len(tensors) < len(entry.made) and (is_whole or entry.kind != "module"):
        raise RuntimeError(f"Run again, a call of the step gives {len(tensors)} tensors in place of {len(entry.made)}.")
    values.update((slot, tensor) for slot, tensor in zip(entry.made, tensors, strict=False) if slot)


def _from(lines: tuple[Frame, ...], call: Callable[[], Any]) -> Callable[[], Any]:
    for frame in lines:
        call = partial(_caller_at(frame), call)
    return call


@lru_cache(maxsize=4096)
def _caller_at(frame: Frame) -> Callable[..., Any]:
    """A function whose frame has this file, line and name, which is all that sites are read from."""
    code = (lambda call: call()).__code__.replace(co_filename=frame.file, co_firstlineno=frame.line, co_name=frame.name)
    return FunctionType(code, {"__builtins__": builtins})  # C code that imports a module looks there.
