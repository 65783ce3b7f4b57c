"""A program that runs from the state of an earlier moment, however far training has moved on."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import BuiltinMethodType

from ..runtime.program.interrupts import handled_signals, signals_held
from ..runtime.program.program import Isolation, Leftovers, Program
from .rewind import Rewind


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RewoundProgram(Program):
    """A program that always runs from its `rewind`, and so never goes stale.

    Around each run, the rewind puts the past in place, and within that the undo journal takes back what the run does.
    """

    rewind: Rewind

    def fingerprinted(self) -> Program:
        return self

    def leftovers(self) -> Leftovers:
        return self.rewind.leftovers()

    @contextmanager
    def isolated(self) -> Iterator[Isolation]:
        with (
            signals_held(_handled_by_the_user()),
            self.rewind.restored(in_place=self.room.stores_on_host),
            super().isolated() as isolation,
        ):
            self.rewind.give_gradients()  # Only now, or the undo journal would keep them after `zero_grad`.
            yield isolation


def _handled_by_the_user() -> list[int]:
    """The signals whose handlers could see the old weights.

    That leaves out built-in handlers: Python's own only raises, and one that holds its signal is a method of a dict.
    """
    return [number for number in handled_signals() if not isinstance(signal.getsignal(number), BuiltinMethodType)]
