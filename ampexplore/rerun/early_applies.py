"""Makes `my_op = Fn.apply` go through our hook, though it was bound before the hook was there.

From torch 2.16 on, `apply` is native, and a bound one calls nothing that could change the Function's arguments. So for
the length of a run, each variable that holds one holds a call of `Fn.apply` by name instead.
"""

from __future__ import annotations

import gc
from contextlib import ExitStack
from functools import partial
from types import BuiltinMethodType, CellType, FrameType
from typing import Any

from torch.autograd import Function

from ..runtime.internals.hook_points import subclasses


def rebind_early_applies(stack: ExitStack) -> None:
    """Until `stack` closes. It searches all objects twice, which is too slow to do at every step of a loop."""
    referrers = gc.get_referrers(*subclasses(Function))
    bound = tuple(one for one in referrers if type(one) is BuiltinMethodType and one.__name__ == "apply")
    by_name = {id(one): partial(_apply, one.__self__) for one in bound}
    for holder in gc.get_referrers(*bound) if bound else ():
        if isinstance(holder, CellType):
            stack.callback(setattr, holder, "cell_contents", holder.cell_contents)
            holder.cell_contents = by_name[id(holder.cell_contents)]
        elif holder is not referrers and (table := _table_of(holder)) is not None:
            for key, item in list(enumerate(table) if isinstance(table, list) else table.items()):
                if id(item) in by_name:
                    table[key] = by_name[id(item)]
                    stack.callback(_put_back, table, key, by_name[id(item)], item)


def _table_of(holder: Any) -> dict[Any, Any] | list[Any] | None:
    """Where an object keeps its variables. A class's may not be written directly, since Python caches them."""
    if type(holder) is list:
        return holder
    if isinstance(holder, dict):
        is_of_class = "__module__" in holder and "__doc__" in holder and "__name__" not in holder
        return None if is_of_class else holder
    return None if isinstance(holder, (type, FrameType)) else getattr(holder, "__dict__", None)


def _apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return cls.apply(*args, **kwargs)


def _put_back(table: Any, key: Any, ours: Any, theirs: Any) -> None:
    """Unless the run has put something else there."""
    is_there = key < len(table) if isinstance(table, list) else key in table
    if is_there and table[key] is ours:
        table[key] = theirs
