"""Our own exceptions."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class StaleCapture(RuntimeError):
    """The weights or inputs have changed since the capture, so running the code again would mislead."""


class DoesNotRepeat(StaleCapture):
    """Run again, the code does something else than it did in the capture."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"The step does not repeat, so it cannot be compared with another run. {difference} It may keep state in "
            "Python, such as an iterator, a counter or a cache. Draw the batch outside the function, and pass such "
            "state as an argument."
        )


class MemoryShortage(NamedTuple):
    """Why a run does not fit, as the end of a sentence, and whether moving more of it to the host could help."""

    reason: str
    host_can_help: bool

    def __str__(self) -> str:
        return self.reason


DEVICE_IS_FULL = MemoryShortage("the device is full", host_can_help=True)
HOST_IS_FULL = MemoryShortage("the host is full", host_can_help=False)


class NoRoom(RuntimeError):
    """Running the code again needs more memory than there is."""

    def __init__(self, shortage: MemoryShortage) -> None:
        super().__init__(
            f"There is not enough memory to run the step again: {shortage}. Free some, or capture a smaller batch."
        )
        self.shortage = shortage


def says_out_of_memory(kind: str, message: str) -> bool:
    """Whether an exception of this class name and message is a shortage of memory. Not all have a class for it."""
    if kind in ("OutOfMemoryError", "MemoryError"):
        return True
    return bool(re.search(r"(CUDA|HIP|XPU|MPS)[\w :]* out of memory|_ALLOC_FAILED|can't allocate memory", message))


class TorchTooDifferent(RuntimeError):
    """A feature rests on a private part of torch that the installed version lacks."""


def missing_api(feature: str, error: BaseException) -> TorchTooDifferent | None:
    """What to say, if an error of our own code comes from a part of torch that is not there."""
    owner = getattr(error, "obj", None)
    homes = (str(error), str(getattr(owner, "__module__", "")), type(owner).__module__)
    if not (isinstance(error, (ImportError, AttributeError)) and any("torch" in home for home in homes)):
        return None
    version = getattr(sys.modules.get("torch"), "__version__", "")
    return TorchTooDifferent(
        f"{feature} is not available with torch {version}, which lacks a private API that it needs ({error}). "
        "Other features may still work."
    )


@contextmanager
def resting_on_torch(feature: str) -> Iterator[None]:
    """Around our own work. What the user's code raises is a result, and never comes this far."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if refusal := missing_api(feature, error):
            raise refusal from error
        raise
