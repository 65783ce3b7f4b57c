"""Keeps the user's line on FX nodes, where torch would lose it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import fx

from ...runtime.internals.hook_points import hook

_WHERE_FROM = ("from_node", "stack_trace", "seq_nr", "is_gradient_acc")


def hand_lines_on(stack: ExitStack) -> None:
    """A node that a graph pass puts in place of another gets its line. The graphs are as they would be."""

    @hook(stack, "torch.fx.Node.replace_all_uses_with")
    def replace_all_uses_with(stock: Any, old: fx.Node, new: fx.Node, *args: Any, **kwargs: Any) -> Any:
        users = stock(old, new, *args, **kwargs)
        waiting = [new] if isinstance(new, fx.Node) and old.meta.get("stack_trace") else []
        for node in waiting:
            if node.op == "call_function" and not node.meta.get("stack_trace"):
                node.meta.update((key, old.meta[key]) for key in _WHERE_FROM if key in old.meta)
                waiting += node.all_input_nodes
        return users
