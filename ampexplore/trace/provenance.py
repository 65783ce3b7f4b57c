"""Keeps the user's line on the nodes that torch's graph passes put in place of others."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from torch import fx

from .compat import patched

_WHERE_FROM = ("from_node", "stack_trace", "seq_nr", "is_gradient_acc")


def handed_on() -> AbstractContextManager[None]:
    """Only metadata is added, so the graphs are as they would be."""
    stock = fx.Node.replace_all_uses_with

    def replace_all_uses_with(old: fx.Node, new: fx.Node, *args: Any, **kwargs: Any) -> Any:
        users = stock(old, new, *args, **kwargs)
        waiting = [new] if isinstance(new, fx.Node) and old.meta.get("stack_trace") else []
        for node in waiting:
            if node.op == "call_function" and not node.meta.get("stack_trace"):
                node.meta.update((key, old.meta[key]) for key in _WHERE_FROM if key in old.meta)
                waiting += node.all_input_nodes
        return users

    return patched(fx.Node, "replace_all_uses_with", replace_all_uses_with)
