"""The settings and random state of the process: read once, and set again for each run."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ...model.recording import RULES
from ..internals.tf32 import MathModes


class GlobalState:
    """Autocast's state, the default dtype, TF32, and the global generators of torch, Python and NumPy."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._autocast = autocast_states(RULES)
        self._cache_enabled = torch.is_autocast_cache_enabled()
        self._default_dtype = torch.get_default_dtype()
        self._math_modes = MathModes()
        self._cpu_rng = torch.get_rng_state()
        self._device_rng = []
        if device != "cpu":
            module = torch.get_device_module(device)
            self._device_rng = [module.get_rng_state(index) for index in range(module.device_count())]
        self._python_rng = random.getstate()
        numpy_random = sys.modules.get("numpy.random")
        self._numpy_rng = numpy_random.get_state() if numpy_random else None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Run a block from this state, and return to the present one whatever the block did."""
        present, nesting = GlobalState(self._device), autocast_nesting()
        try:
            self._set()
            yield
        finally:
            for _ in range(autocast_nesting() - nesting):
                torch.autocast_decrement_nesting()
            present._set()

    def _set(self) -> None:
        torch.clear_autocast_cache()
        set_autocast_states(self._autocast)
        torch.set_autocast_cache_enabled(self._cache_enabled)
        torch.set_default_dtype(self._default_dtype)
        self._math_modes.set()
        self.set_generators()

    def set_generators(self) -> None:
        torch.set_rng_state(self._cpu_rng)
        for index, state in enumerate(self._device_rng):
            module = torch.get_device_module(self._device)
            # Setting it, even to the same state, makes cuDNN seed the dropout of its RNNs anew.
            if not torch.equal(state, module.get_rng_state(index)):
                module.set_rng_state(state, index)
        random.setstate(self._python_rng)
        if self._numpy_rng is not None:
            sys.modules["numpy.random"].set_state(self._numpy_rng)


class AutocastState(NamedTuple):
    enabled: bool
    dtype: torch.dtype


def autocast_states(devices: Iterable[str]) -> dict[str, AutocastState]:
    return {d: AutocastState(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices}


def set_autocast_states(states: dict[str, AutocastState]) -> None:
    for device, state in states.items():
        torch.set_autocast_enabled(device, state.enabled)
        torch.set_autocast_dtype(device, state.dtype)


def autocast_nesting() -> int:
    """How many autocast regions are open on this thread."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
