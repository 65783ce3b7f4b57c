"""Which installed packages are told that there is a GPU, and what they remember of it."""

from __future__ import annotations

import glob
import inspect
import os
import sys
from contextlib import ExitStack
from functools import cache
from types import FrameType
from typing import Any

from ..internals import frames

_BINARIES = ("*.so", "*.pyd", "*.dll", "*.dylib")
# An answer that was cached before we came is on no stack, so its home has to be named.
_CACHING_MODULES = ("transformers.utils.import_utils",)
# Transformers downloads kernels for the device that a `device_map` names, and asks torch nothing first.
_HUB_KERNELS = "USE_HUB_KERNELS"


class Libraries:
    """A package needs to believe in a GPU to choose its dtype and scaler, but must not load kernels for it."""

    def __init__(self, stack: ExitStack, device: str) -> None:
        self._caches: set[Any] = {
            function
            for name in _CACHING_MODULES
            for function in list(getattr(sys.modules.get(name), "__dict__", {}).values())
            if _is_cached(function) and device in inspect.unwrap(function).__code__.co_names
        }
        self._forget()
        stack.callback(self._forget)
        if _HUB_KERNELS not in os.environ:
            os.environ[_HUB_KERNELS] = "NO"
            stack.callback(os.environ.pop, _HUB_KERNELS, None)

    def may_believe(self, module: str, asking: FrameType | None) -> bool:
        """Kernels are loaded during an import, or by a package that has compiled code."""
        if _has_binaries(module.partition(".")[0]):
            return False
        for frame in frames.outward(asking):
            owner, name = frames.owner(frame.f_code.co_filename), frame.f_code.co_name
            if owner == "user":
                break
            if owner == "library" and name == "<module>" and frame.f_globals.get("__name__") != "__main__":
                return False
            if owner == "library" and _is_cached(function := frame.f_globals.get(name)):
                self._caches.add(function)
        return True

    def _forget(self) -> None:
        for function in self._caches:
            function.cache_clear()


def _is_cached(function: Any) -> bool:
    return hasattr(type(function), "cache_clear")


@cache
def _has_binaries(package: str) -> bool:
    folders = map(glob.escape, getattr(sys.modules.get(package), "__path__", ()))
    places = [place for folder in folders for place in (folder, os.path.join(folder, "*"))]
    return any(glob.glob(os.path.join(place, pattern)) for place in places for pattern in _BINARIES)
