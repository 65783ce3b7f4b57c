"""The settings of code that opens its own autocast regions."""

from __future__ import annotations

from typing import Any

import torch

from ...model.dtypes import name_of
from ...model.recording import RULES, Settings
from ..program.request import checked_rules


def settings_for(rules: Any) -> Settings:
    """A first guess: only the ops will tell the dtype, the mode and whether an accelerator is used."""
    rules = None if rules is None else checked_rules(rules)
    present = torch.accelerator.current_accelerator(check_available=True)
    device = present.type if present and present.type in RULES and rules in (None, present.type) else "cpu"
    rules = rules or device
    dtype = name_of(torch.get_autocast_dtype(rules))
    return Settings(dtype, "train", device, rules, autocast=False, recorded=True)
