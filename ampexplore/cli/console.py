"""What the commands share: exit statuses, messages, and the checks of a path to write."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..model.destination import check_destination
from ..model.finding import Finding
from ..view.flags import for_the_command

CLEAN = 0
FINDINGS = 1
OWN_FAILURE = 2
INCOMPLETE = 2  # A verdict with no alarm that could not look everywhere. It shares the status of a failure.
SCRIPT_FAILED = 3
INTERRUPTED = 130


class UsageError(Exception):
    """A mistake that one sentence explains."""


def status_of(findings: Iterable[Finding], is_complete: bool) -> int:
    if has_alarms(findings):
        return FINDINGS
    return CLEAN if is_complete else INCOMPLETE


def has_alarms(findings: Iterable[Finding]) -> bool:
    return any(finding.severity != "note" for finding in findings)


def print_line(text: str) -> None:
    """Print in one write, since the ranks of a job share the stream."""
    print(f"{text}\n", end="", flush=True)


def say(words: str) -> None:
    """Write a message to stderr, in one write too."""
    print(f"ampexplore: {for_the_command(words)}\n", end="", file=sys.stderr, flush=True)


@contextmanager
def refusing(kinds: tuple[type[Exception], ...] = (OSError, ValueError)) -> Iterator[None]:
    """Treat errors of these kinds as the user's mistakes, which need no traceback."""
    try:
        yield
    except kinds as mistake:
        raise UsageError(str(mistake)) from None


def writable(path: str, example: str, but_not: Sequence[str | Path]) -> Path:
    """Check that a path can be written. The result is absolute, since a script may change the directory."""
    destination = check_destination(path, example).absolute()
    if any(destination.resolve() == Path(other).resolve() for other in but_not):
        raise ValueError(f"Writing {path} would overwrite a file that this command needs. Give another name.")
    if not os.access(destination if destination.exists() else destination.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: permission denied.")
    return destination
