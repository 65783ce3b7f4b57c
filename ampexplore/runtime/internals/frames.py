"""Finds the user's line among Python frames."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import FrameType, TracebackType
from typing import Literal

import torch

from ...errors import TorchTooDifferent, missing_api
from ...model.graph import Site, Stage
from ...model.recording import Source
from ...model.repair import PASTED_FRAMES

Owner = Literal["ours", "torch", "python", "library", "user"]

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_DEMO = os.path.join(_OURS, "demo_model.py")
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_MODE_PLUMBING = ("_ops.py", "_compile.py", "_dynamo/eval_frame.py", "overrides.py")
_CONTEXT_LINES = 2


@lru_cache(maxsize=4096)
def owner(file: str) -> Owner:
    if file.startswith(_OURS):
        return "user" if file == _DEMO else "ours"
    if file.startswith((_TORCH, "<eval_with_key>")):
        return "torch"
    if "site-packages" in file or "dist-packages" in file:
        return "library"
    return "python" if file.startswith((_STDLIB, "<frozen ")) else "user"


def in_torch_file(file: str, *paths: str) -> bool:
    """Whether a file is at or under one of these paths, given with "/" from torch's folder."""
    return file.startswith(_TORCH) and file[len(_TORCH) :].replace(os.sep, "/").startswith(paths)


def pick_sites(stack: Iterable[tuple[str, int]]) -> tuple[Site | None, Site | None]:
    """From frames given innermost first: the first outside torch, and the user's own if that is another."""
    site = None
    for file, line in stack:
        kind = owner(file)
        if kind == "user":
            return (site, Site(file, line)) if site else (Site(file, line), None)
        if kind == "library" and site is None:
            site = Site(file, line)
    return site, None


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller_site() -> Site | None:
    """The line that called into ampexplore."""
    site, user_site = pick_sites((f.f_code.co_filename, f.f_lineno) for f in outward(sys._getframe(1)))
    return user_site or site


def raised_at(error: BaseException) -> Site | None:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return pick_sites((f.f_code.co_filename, line) for f, line in frames if f.f_code.co_name not in PASTED_FRAMES)[0]


def lacking_in_torch(feature: str, error: BaseException) -> TorchTooDifferent | None:
    """A refusal, if what ended a run of the user's code was our own reach for a part of torch that is not there."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost = next((code for code in reversed(codes) if code.co_name != "__getattr__"), None)
    is_lookup = isinstance(error, ImportError) or getattr(error, "name", None)
    return missing_api(feature, error) if is_lookup and innermost and owner(innermost.co_filename) == "ours" else None


def tidy_traceback(error: BaseException) -> None:
    """Drop our own frames, and the locals of the rest, which would keep activations alive."""
    for link in causes(error):
        traceback.clear_frames(link.__traceback__)
        for frame in outward(link.__traceback__ and link.__traceback__.tb_frame):
            if owner(frame.f_code.co_filename) == "ours":
                with suppress(RuntimeError):  # Still running.
                    frame.clear()
        entries, entry = [], link.__traceback__
        while entry is not None:
            entries.append(entry)
            entry = entry.tb_next
        for old in reversed(entries):
            file = old.tb_frame.f_code.co_filename
            if owner(file) != "ours" and not in_torch_file(file, *_MODE_PLUMBING):
                entry = TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
        BaseException.with_traceback(link, entry)  # A frozen dataclass refuses an assignment.


def causes(error: BaseException) -> list[BaseException]:
    """An exception and those that it was raised from or during."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain


def collect_sources(stage: Stage, sources: dict[str, Source]) -> None:
    """Add the lines around a stage's sites, while the files and notebook cells are still as they ran."""
    sites = {node.call.site for node in stage.nodes} | {node.call.user_site for node in stage.nodes}
    sites.update(place.site for place in (*stage.breaks, stage.failure) if place)
    add_sources(sites, sources)


def add_sources(sites: Iterable[Site | None], sources: dict[str, Source]) -> None:
    for file, line in filter(None, sites):
        if file not in sources:
            linecache.checkcache(file)
            sources[file] = Source(label(file), digest=digest(tuple(linecache.getlines(file))))
        for number in range(max(1, line - _CONTEXT_LINES), line + _CONTEXT_LINES + 1):
            if text := linecache.getline(file, number):
                sources[file].lines.setdefault(number, text.rstrip())


@lru_cache(maxsize=32)
def digest(lines: tuple[str, ...]) -> str:
    text = "\n".join(line.rstrip("\r\n") for line in lines)
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def label(file: str) -> str:
    """A file's short name: "model.py", "peft/.../layer.py" in an installed package, "In[3]" for a notebook cell."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    number = getattr(shell and shell.compile, "_filename_map", {}).get(file)
    if number is not None:
        return f"In[{number}]"
    parts = re.split(r"[\\/]", re.split(r"(?:site|dist)-packages[\\/]", file)[-1])
    if "-packages" not in file or len(parts) == 1:
        return os.path.basename(file)
    return ("/" if len(parts) == 2 else "/.../").join([parts[0], parts[-1]])
