"""What the emulation could not honour, by the line that asked for it."""

from __future__ import annotations

import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType

from ...model.graph import Site
from ..internals import frames

_MOST_PLACES = 3


@dataclass(slots=True)
class Placement:
    """What the code has said about devices.

    - `reached_device`: a tensor has been sent to the imitated device.
    - `chose_cpu`: where a library last sent a module to the CPU.
    - `cpu_regions`: the ids of the open, enabled autocast regions that name "cpu".
    - `uncast_lines`: those that have computed, under autocast, with tensors that the code keeps on the CPU.
    """

    reached_device: bool = False
    chose_cpu: Site | None = None
    cpu_regions: set[int] = field(default_factory=set)
    uncast_lines: dict[Site, None] = field(default_factory=dict)


class Remarks:
    """Sentences with `{where}` in them, each with the lines that it is about."""

    def __init__(self, device: str, placement: Placement | None = None) -> None:
        self.title, self.placement = device.upper(), placement or Placement()
        self._sites: dict[str, dict[Site, None]] = defaultdict(dict)
        self._inner: list[Remarks] = []

    def add(self, sentence: str, site: Site | None) -> None:
        if site:
            for remarks in (self, *self._inner):
                remarks._sites[sentence][site] = None

    def sentences(self) -> list[str]:
        return [sentence.replace("{where}", _listing(list(sites))) for sentence, sites in self._sites.items()]

    @contextmanager
    def from_now_on(self) -> Iterator[Remarks]:
        """Only what is added within the block."""
        self._inner.append(Remarks(self.title, self.placement))
        try:
            yield self._inner[-1]
        finally:
            self._inner.pop()


def asking_frame(*through: str) -> FrameType | None:
    """The frame that called into the emulation, unless it is torch's. `through` are torch's files to look past."""
    for frame in frames.outward(sys._getframe(1)):
        file = frame.f_code.co_filename
        kind = frames.owner(file)
        if kind in ("user", "library"):
            return frame
        if kind == "torch" and not frames.in_torch_file(file, "overrides.py", "utils/_device.py", *through):
            break
    return None


def site_of(frame: FrameType | None) -> Site | None:
    return Site(frame.f_code.co_filename, frame.f_lineno) if frame else None


def line_matches(frame: FrameType, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("#")[0]))


def _listing(sites: list[Site]) -> str:
    places = ", ".join(f"{frames.label(site.file)}:{site.line}" for site in sites[:_MOST_PLACES])
    return places + (f" and {len(sites) - _MOST_PLACES} more" if len(sites) > _MOST_PLACES else "")
