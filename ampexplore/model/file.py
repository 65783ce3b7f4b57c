"""Saved captures: gzip around two lines of JSON, a header and the recording. See docs/reference/file-format.md."""

from __future__ import annotations

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._version import __version__
from . import codec, migration
from .destination import check_destination, write_whole
from .recording import STAGE_TITLES, Recording

FORMAT = 2
MAX_BYTES = 256 * 2**20

_KIND = "ampexplore capture"
_GZIP = b"\x1f\x8b"
_MAX_HEADER = 4096
_CHUNK = 2**22
_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    b"\x80": "a pickle",
    b"<": "a web page; a report opens in a browser",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
    b"\x1f\xef\xbf\xbd": "a gzip file that was copied as text, which destroys it",
    b'{"kind":"ampexplore': "one that has been unpacked; pack it again with gzip",
}


class _Unreadable(Exception):
    """Why a file cannot be read, as the words after its name."""


def save(recording: Recording, path: str | os.PathLike[str]) -> Path:
    destination = check_destination(path, "capture.ampx")
    header = {"kind": _KIND, "format": FORMAT, "written_by": __version__}
    lines = (json.dumps(part, separators=(",", ":"), allow_nan=False) for part in (header, codec.encode(recording)))
    return write_whole(destination, gzip.compress("".join(f"{line}\n" for line in lines).encode(), 6, mtime=0))


def read(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> Recording:
    source = Path(path).expanduser()
    if source.is_dir():
        raise IsADirectoryError(f"{source} is a folder. Give the name of a saved capture.")
    if not source.exists():
        raise FileNotFoundError(f"There is no file {source}.")
    try:
        with source.open("rb") as file:
            return _recording(*_unpack(file, max_bytes))
    except _Unreadable as refusal:
        raise ValueError(f"{source} {refusal}.") from None


def _unpack(file: io.BufferedReader, max_bytes: int) -> tuple[dict[str, Any], bytes]:
    _check_start(file.peek(64))
    try:
        with gzip.GzipFile(fileobj=file) as stream:
            header = _header(stream.readline(_MAX_HEADER))
            chunks, size = [], 0
            while chunk := stream.read(_CHUNK):
                chunks.append(chunk)
                if (size := size + len(chunk)) > max_bytes:
                    raise _Unreadable(
                        f"unpacks to more than the limit of {max_bytes:,} bytes. "
                        "If you trust it, raise the limit with ax.load(path, max_bytes=...)"
                    )
    except EOFError:
        raise _Unreadable("is cut off: it ends before its data does. Copy or save it again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise _Unreadable(f"is damaged: {error}. Copy or save it again") from None
    return header, b"".join(chunks)


def _check_start(start: bytes) -> None:
    if not start:
        raise _Unreadable("is empty")
    if start == _GZIP[:1]:
        raise _Unreadable("is cut off after its first byte")
    if not start.startswith(_GZIP):
        guess = next((f": it looks like {what}" for mark, what in _LOOKALIKES.items() if start.startswith(mark)), "")
        raise _Unreadable(f"is not a saved capture{guess}")


def _header(line: bytes) -> dict[str, Any]:
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("kind") != _KIND:
        inside = "another gzip file; unpack it once" if line.startswith(_GZIP) else "something else"
        raise _Unreadable(f"is not a saved capture: it is a gzip file that holds {inside}")
    version = header.get("format")
    if type(version) is not int or version < 1:
        raise _Unreadable(f"is damaged: its format is given as {version!r}")
    if version > FORMAT:
        raise _Unreadable(
            f"has format {version}, from the newer ampexplore {header.get('written_by')}. "
            f"This is {__version__}, which reads up to format {FORMAT}: upgrade it"
        )
    return header


def _recording(header: dict[str, Any], body: bytes) -> Recording:
    try:
        data = json.loads(body)
        if header["format"] == 1:
            migration.to_format_2(data)
        recording = codec.decode(data)
        problem = next(_unusable(recording), None)
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
    if problem is None:
        return recording
    writer = header.get("written_by")
    origin = "" if writer == __version__ else f". It is from ampexplore {writer}, and this is {__version__}"
    raise _Unreadable(f"is not a valid capture: {problem}{origin}")


def _unusable(recording: Recording) -> Iterator[str]:
    """What the views cannot work without. `Recording.problems` is stricter, and may grow stricter still."""
    if "eager" not in recording.stages:
        yield "it has no eager stage"
    for name, stage in recording.stages.items():
        if name != stage.name or name not in STAGE_TITLES:
            yield f"it has an unknown stage, {name!r}"
        earlier: set[str] = set()
        for node in stage.nodes:
            if recording.by_id[node.id] is not node:
                yield f"two nodes have the id {node.id!r}"
            if not earlier.issuperset(node.reads + node.reused):
                yield f"node {node.id!r} reads one that is not before it"
            if any(link and link not in recording.by_id for link in (node.forward_id, node.source_id, node.eager_id)):
                yield f"node {node.id!r} links to one that does not exist"
            earlier.add(node.id)
        if stage.failure and stage.failure.node_id and stage.failure.node_id not in recording.by_id:
            yield f"the failure of {name} is in a node that does not exist"
