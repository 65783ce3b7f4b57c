"""Kernels that torch has no public name for, and its choice among kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .compat import C
from .lookup import private

scaled_mm = private("torch._scaled_mm")


@contextmanager
def unfused_attention_allowed() -> Iterator[None]:
    """Let attention fall back to plain ops, whichever kernels the code has asked for."""
    before = C._get_math_sdp_enabled()
    try:
        C._set_sdp_use_math(True)
        yield
    finally:
        C._set_sdp_use_math(before)
