"""Reads and sets the state of a random generator of torch, NumPy or Python."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ..internals.compat import Generator


def generator_types() -> tuple[type, ...]:
    numpy_random = sys.modules.get("numpy.random")
    names = ("Generator", "BitGenerator", "RandomState") if numpy_random else ()
    return Generator, random.Random, *(getattr(numpy_random, name) for name in names)


def rewinder(generator: Any) -> Callable[[], object]:
    """Gives a function that sets the generator back to its present state."""
    if isinstance(generator, random.SystemRandom):  # It has no state.
        return lambda: None
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, Generator):
        return partial(generator.set_state, generator.get_state())
    if hasattr(generator, "set_state"):
        return partial(generator.set_state, generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    return partial(setattr, bits, "state", bits.state)
