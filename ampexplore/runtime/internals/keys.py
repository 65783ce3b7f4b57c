"""The dispatch keys in force where the code called an op, and those that the op's kernel must have."""

from __future__ import annotations

import threading
from typing import Any

from .compat import C
from .dispatcher import autocast_key, key_set

_ABOVE_PYTHON = C._dispatch_keyset_full() - C._dispatch_keyset_full_after(C.DispatchKey.Python) - key_set("Python")
_keys_off = C._dispatch_tls_local_exclude_set


class Caller:
    """The state that an op was called in.

    - `off`: the dispatch keys that were off.
    - `autocast`: the device whose autocast was on, or "".
    - `is_plain`: no tensor subclass and no other mode stands between us and the kernel.
    """

    __slots__ = ("_guards", "autocast", "is_plain", "off")

    def __init__(self, off: Any, device: str, is_plain: bool = False) -> None:
        self.off, self.is_plain = off, is_plain
        self.autocast = next((d for d in (device, "cpu") if not off.has(C._dispatch_key_parse(autocast_key(d)))), "")
        self._guards: dict[int, Any] = {}

    @classmethod
    def here(cls, device: str) -> Caller:
        """Outside a dispatch mode's handler."""
        return cls(_keys_off(), device)

    def keys_back_on(self, keys: Any) -> Any:
        """A guard under which those of `keys` are on that the caller had on."""
        return C._ForceDispatchKeyGuard(C._dispatch_tls_local_include_set(), self._still_off(keys))

    def in_kernel(self, keys: Any) -> Any:
        """The same for one of torch's own kernels. `keys` must be a constant, since key sets have no hash."""
        if not self.is_plain:
            return self.keys_back_on(keys)
        if (guard := self._guards.get(id(keys))) is None:
            # It is used again, so it must not hold the keys of a transform around this op.
            included = C._dispatch_tls_local_include_set() - _ABOVE_PYTHON
            guard = self._guards[id(keys)] = C._ForceDispatchKeyGuard(included, self._still_off(keys))
        return guard

    def _still_off(self, keys: Any) -> Any:
        return _keys_off() - (keys - self.off)


class Callers(threading.local):
    """Torch's guards and key sets are slow to make from Python, so each thread keeps those of plain callers."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._as_called = C._RestorePythonTLSSnapshot()
        self._known: dict[int, Caller] = {}

    def plain(self) -> Caller:
        """Of the op that a dispatch mode is handling."""
        with self._as_called:
            off = _keys_off()
        return self._known.get(keys := off.raw_repr()) or self._known.setdefault(keys, Caller(off, self._device, True))

    def unusual(self) -> Caller:
        with self._as_called:
            return Caller.here(self._device)
