"""Dynamo, AOTAutograd and inductor. They are slow to import, so each function imports what it needs."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from .lookup import find, private

# A decorator: dynamo neither traces the function nor starts a graph within it. It imports dynamo on the first call.
uncompiled = private("torch._disable_dynamo")


def aot_settings(**settings: Any) -> AbstractContextManager[Any]:
    """Change settings of AOTAutograd for a block."""
    return find("torch._functorch.config").patch(**settings)


def has_aot_setting(name: str) -> bool:
    return hasattr(find("torch._functorch.config"), name)
