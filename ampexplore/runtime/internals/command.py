"""Where `ampexplore run` was typed, and the variables of its script. A fix must be given in terms of those."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(slots=True)
class _Command:
    folder: Path
    variables: dict[str, Any] = field(default_factory=dict)


_running: list[_Command] = []


@contextmanager
def running() -> Iterator[None]:
    _running.append(_Command(Path.cwd().resolve()))
    try:
        yield
    finally:
        _running.pop()


def note_script(variables: dict[str, Any]) -> None:
    if _running:
        _running[-1].variables = variables


def script_variables() -> dict[str, Any]:
    """The globals of the script, also once it has ended."""
    return _running[-1].variables if _running else {}


def working_folder() -> Path:
    """That of the command, although its script may have changed to another."""
    return _running[-1].folder if _running else Path.cwd().resolve()
