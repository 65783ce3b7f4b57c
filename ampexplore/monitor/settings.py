"""The settings of code that opens its own autocast regions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..model.dtypes import name_of
from ..model.recording import RULES, Settings
from ..runtime.autocast.kernels import AutocastKernels
from ..runtime.emulation import emulating
from ..runtime.emulation.presence import is_missing, is_present, known_missing
from ..runtime.program.request import checked_rules


def settings_for(rules: Any) -> Settings:
    """A first guess: only the ops will tell the dtype, the mode and whether an accelerator is used.

    This may start the accelerator's driver, so under a script it must wait until a step begins.
    """
    rules = None if rules is None else checked_rules(rules)
    built_for = torch.accelerator.current_accelerator()
    device = "cpu"
    if built_for and built_for.type in RULES and rules in (None, built_for.type) and not is_missing(built_for.type):
        device = built_for.type
    return _settings(device, rules or device)


@contextmanager
def following_rules(rules: str | None) -> Iterator[Callable[[], list[str]]]:
    """Have a whole script follow another device's rules, so that the chosen step meets the weights that it would.

    It gives a function that tells what the script has asked of that device so far, and did not get.
    """
    settings = _imitation_for(rules)
    if settings is None:
        yield list
        return
    with known_missing(settings.rules), emulating(settings.rules) as remarks, AutocastKernels(settings).installed():
        yield remarks.sentences


def _imitation_for(rules: Any) -> Settings | None:
    """The settings under which a whole script imitates a device, if it has to. This starts no driver."""
    rules = "cpu" if rules is None else checked_rules(rules)
    if rules == "cpu" or is_present(rules):
        return None
    return _settings("cpu", rules)


def _settings(device: str, rules: str) -> Settings:
    dtype = name_of(torch.get_autocast_dtype(rules))
    return Settings(dtype, "train", device, rules, autocast=False, recorded=True)
