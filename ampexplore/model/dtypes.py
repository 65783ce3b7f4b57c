"""Number formats, by the names that torch gives them."""

from __future__ import annotations

import re
from functools import cache

HALVES = ("float16", "bfloat16")

_SHORT = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_ALIASES = {"half": "float16"} | {brief: name for name, brief in _SHORT.items()}


@cache
def name_of(dtype: object) -> str:
    """`torch.bfloat16` as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def parse_autocast_dtype(dtype: object) -> str:
    """The name of an autocast dtype, however the user spelled it."""
    spelled = str(dtype).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(spelled, spelled)
    if name not in HALVES:
        hint = " To run without autocast, pass autocast=False." if name in ("float32", "float") else ""
        raise ValueError(
            f"dtype={dtype!r} is not an autocast dtype. Choose 'float16' (fp16, half) or 'bfloat16' (bf16).{hint}"
        )
    return name


def short(dtype: str) -> str:
    return _SHORT.get(dtype) or dtype.replace("float8_", "fp8 ")


@cache
def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))


@cache
def bits(dtype: str) -> int:
    """Bits that one element takes in memory."""
    width = re.search(r"\d+", dtype)
    return max(8, int(width.group())) if width else 8


def family(dtype: str) -> str:
    """The entry of the colour table that a dtype is drawn with."""
    if dtype in _SHORT or dtype == "bool":
        return dtype
    if dtype.startswith("complex"):
        return f"float{bits(dtype) // 2}"
    return "float8" if is_float(dtype) else "int"
