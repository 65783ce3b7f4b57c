"""Torch's settings that let a matrix kernel keep fewer bits than its dtype has: TF32 and float16 accumulation.

TF32 has an old interface (`allow_tf32`) and a new one (`fp32_precision`), and the old one's getters raise once
they are mixed. The kernels follow the new one's getters, which answer whichever interface was used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .compat import C

_get, _set = C._get_fp32_precision_getter, C._set_fp32_precision_setter
_BACKENDS, _KINDS = ("cuda", "mkldnn"), ("matmul", "conv", "rnn")
# A setting of "none" follows its backend's "all", and that follows the generic one. Parents come first.
_SETTINGS = [("generic", "all"), *((backend, kind) for backend in _BACKENDS for kind in ("all", *_KINDS))]
_REDUCED = ("tf32", "bf16")


def allows_tf32(kind: str) -> bool:
    return bool(_get("cuda", kind) == "tf32")


@contextmanager
def without_tf32(backends: tuple[str, ...] = _BACKENDS) -> Iterator[None]:
    """Float32 kernels keep all their bits, on a GPU and in oneDNN.

    A setting that was never set cannot be made so again. It is switched through its parent instead.
    """
    changed = []
    try:
        for backend in backends:
            if any(_get(backend, kind) in _REDUCED for kind in _KINDS):
                changed.append((backend, "all", _own_value(backend)))
                _set(backend, "all", "ieee")
                for kind in _KINDS:
                    if (value := _get(backend, kind)) in _REDUCED:
                        changed.append((backend, kind, value))
                        _set(backend, kind, "ieee")
        yield
    finally:
        for setting in changed:
            _set(*setting)


def _own_value(backend: str) -> str:
    generic = _get("generic", "all")
    with ExitStack() as stack:
        stack.callback(_set, "generic", "all", generic)
        _set("generic", "all", "none")
        return str(_get(backend, "all"))


class MathModes:
    """These settings as they are now. `set` writes only those that have changed since."""

    def __init__(self) -> None:
        self._values = [_get(*setting) for setting in _SETTINGS]
        self._matmul, self._cudnn = _old_matmul_precision(), _old(C._get_cudnn_allow_tf32)
        self._fp16_accumulation = C._get_cublas_allow_fp16_accumulation()

    def set(self) -> None:
        C._set_cublas_allow_fp16_accumulation(self._fp16_accumulation)
        self._set_new()
        if _old_matmul_precision() != self._matmul:
            C._set_float32_matmul_precision(self._matmul or "highest")
        if _old(C._get_cudnn_allow_tf32) != self._cudnn:
            C._set_cudnn_allow_tf32(self._cudnn is not False)  # Behind a getter that raised is, as a rule, the default.
        self._set_new()  # The old setters write the new settings too.

    def _set_new(self) -> None:
        for setting, value in zip(_SETTINGS, self._values, strict=True):
            for candidate in ("none", value):
                if _get(*setting) != value:
                    _set(*setting, candidate)


def _old_matmul_precision() -> str | None:
    with without_tf32():  # Then no new setting contradicts it.
        return _old(C._get_float32_matmul_precision)


def _old(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except RuntimeError:
        return None
