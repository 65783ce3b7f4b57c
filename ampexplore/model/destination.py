"""Writes a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path


def check_destination(path: str | os.PathLike[str], example: str = "report.html") -> Path:
    """Fail before the work, which can take minutes."""
    destination = Path(path).expanduser()
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Give a file name, such as {example}.")
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {destination}: there is no folder {destination.parent}.")
    return destination


def write_whole(destination: Path, content: bytes) -> Path:
    """An earlier file is replaced only by a whole new one."""
    if destination.exists() and not destination.is_file():  # A device or a pipe must stay what it is.
        destination.write_bytes(content)
        return destination
    target = destination.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")  # Ranks on several machines can share a pid.
    try:
        with draft.open("xb") as file:
            if target.exists():  # Before the content, which the earlier file may have kept private.
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {destination}: {error.strerror or error}") from None
    finally:
        draft.unlink(missing_ok=True)
    return destination
