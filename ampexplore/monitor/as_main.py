"""Runs a script or a module as `python` would."""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import os
import sys
import threading
import types
from contextlib import ExitStack

from ..runtime.internals import command


def find_module(name: str) -> importlib.machinery.ModuleSpec:
    """As `python -m` finds it. Raises ImportError if there is none."""
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None or not hasattr(spec.loader, "get_code"):
        raise ImportError(f"No module named {name} can be run")
    return spec


def run_as_main(script: str, arguments: list[str], is_module: bool, until: ExitStack | None = None) -> None:
    """It returns when the script's threads have ended too. Its exit handlers will see it as `__main__` again.

    With `until`, its arguments and its path stay in place until that closes, for code of its own that runs again.
    """
    before, streams = (sys.modules["__main__"], sys.argv, sys.path[:]), (sys.stdout, sys.stderr)
    main, others = types.ModuleType("__main__"), set(threading.enumerate())
    try:
        if is_module:
            sys.path[0] = os.getcwd()
            spec = main.__spec__ = find_module(script)
            main.__package__, main.__loader__, main.__file__ = spec.parent, spec.loader, spec.origin
            code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
        else:
            path = main.__file__ = os.path.abspath(
                script
            )  # Its lines must be found after it has changed the directory.
            sys.path[0] = os.path.dirname(os.path.realpath(path))
            loader = main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
            code = loader.source_to_code(loader.get_data(path), path)
        sys.argv, sys.modules["__main__"] = [main.__file__ or script, *arguments], main
        command.note_script(vars(main))
        exec(code, vars(main))
        for thread in set(threading.enumerate()) - others:
            # The workers of a pool wait for more until Python itself ends.
            if not thread.daemon and not type(thread).__module__.startswith("concurrent.") and not _is_pooled(thread):
                thread.join()
    finally:
        atexit.register(_become, main, sys.argv, sys.path[:])  # The last to be registered runs first.
        sys.stdout, sys.stderr = streams
        if until is None:
            _become(*before)
        else:
            until.callback(_become, *before)


def _is_pooled(thread: threading.Thread) -> bool:
    return str(getattr(getattr(thread, "_target", None), "__module__", "")).startswith("concurrent.")


def _become(main: types.ModuleType, argv: list[str], path: list[str]) -> None:
    sys.argv, sys.path[:], sys.modules["__main__"] = argv, path, main
