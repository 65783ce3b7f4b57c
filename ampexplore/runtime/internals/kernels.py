"""Kernels that torch has no public name for, and its choice among kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .compat import C
from .lookup import private

scaled_mm = private("torch._scaled_mm")
# The norm of each tensor of a list, in few launches.
norm_of_each = private("torch._foreach_norm")

is_cudnn_enabled = private("torch._C._get_cudnn_enabled")
allows_fp16_accumulation = private("torch._C._get_cublas_allow_fp16_accumulation")


@contextmanager
def unfused_attention_allowed() -> Iterator[None]:
    """Let attention fall back to plain ops, whichever kernels the code has asked for."""
    before = C._get_math_sdp_enabled()
    try:
        C._set_sdp_use_math(True)
        yield
    finally:
        C._set_sdp_use_math(before)


@contextmanager
def onednn_off() -> Iterator[None]:
    before = C._get_mkldnn_enabled()
    try:
        C._set_mkldnn_enabled(False)
        yield
    finally:
        C._set_mkldnn_enabled(before)
