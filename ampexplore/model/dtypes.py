"""Number formats, by the names that torch gives them, and their arithmetic."""

from __future__ import annotations

import math
import re
from functools import cache
from typing import NamedTuple


class Format(NamedTuple):
    """`normal` is the least normal number, and `fraction_bits` are those after the point."""

    short: str
    fraction_bits: int
    normal: float
    largest: float
    alias: str | None = None
    is_autocast: bool = False

    @property
    def tiny(self) -> float:
        """The least positive number. Half of it rounds to zero."""
        return self.normal * 2.0**-self.fraction_bits

    @property
    def exact_up_to(self) -> int:
        """It holds every whole number up to this one."""
        return 2 << self.fraction_bits


FORMATS = {
    "float64": Format("fp64", 52, 2.0**-1022, (2 - 2**-52) * 2.0**1023),
    "float32": Format("fp32", 23, 2.0**-126, (2 - 2**-23) * 2.0**127, "float"),
    "float16": Format("fp16", 10, 2.0**-14, 65504.0, "half", is_autocast=True),
    "bfloat16": Format("bf16", 7, 2.0**-126, (2 - 2**-7) * 2.0**127, is_autocast=True),
    "float8_e5m2": Format("fp8 e5m2", 2, 2.0**-14, 57344.0),
    "float8_e4m3fn": Format("fp8 e4m3fn", 3, 2.0**-6, 448.0),
}
HALVES = tuple(name for name, row in FORMATS.items() if row.is_autocast)
FLOAT16_MAX, FLOAT16_TINY = FORMATS["float16"].largest, FORMATS["float16"].tiny


@cache
def name_of(dtype: object) -> str:
    """`torch.bfloat16` as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def parse_autocast_dtype(dtype: object) -> str:
    """The name of an autocast dtype, however the user spelled it."""
    spelled = str(dtype).strip().lower().removeprefix("torch.")
    name = next((name for name, row in FORMATS.items() if spelled in (row.short, row.alias)), spelled)
    if name not in HALVES:
        hint = " To run without autocast, pass autocast=False." if name == "float32" else ""
        raise ValueError(
            f"dtype={dtype!r} is not an autocast dtype. Choose 'float16' (fp16, half) or 'bfloat16' (bf16).{hint}"
        )
    return name


def short(dtype: str) -> str:
    return FORMATS[dtype].short if dtype in FORMATS else dtype.replace("float8_", "fp8 ")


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
    if dtype == "bool" or (dtype in FORMATS and bits(dtype) > 8):
        return dtype
    if dtype.startswith("complex"):
        return f"float{bits(dtype) // 2}"
    return "float8" if is_float(dtype) else "int"


def largest(dtype: str) -> float:
    """For a dtype of unknown range, that of a Python float."""
    return FORMATS.get(dtype, FORMATS["float64"]).largest


def spacing(value: float, dtype: str) -> float:
    """The distance between the numbers of a format around a value."""
    row = FORMATS[dtype]
    return 2.0 ** (math.frexp(max(abs(value), row.normal))[1] - 1 - row.fraction_bits)


def rounded(value: float, dtype: str) -> float:
    step = spacing(value, dtype)
    return round(value / step) * step
