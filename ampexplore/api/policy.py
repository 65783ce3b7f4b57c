"""`policy`: autocast's lists, as a table."""

from __future__ import annotations

import pandas as pd

from ..model.dtypes import name_of
from ..runtime.autocast import cast_lists as lists
from ..runtime.internals.dispatcher import find_op
from ..runtime.program.request import checked_rules
from ..view.table import frame


def policy(rules: str) -> pd.DataFrame:
    """Autocast's lists for a device, read from the installed torch, with the ops given to `register_autocast`.

    The columns are `op`, `policy` and `dtype`, which is what the op runs in where that does not
    depend on the region or the operands. The device need not be present.

    Args:
        rules: "cuda", "cpu", "xpu" or "mps".
    """
    device = checked_rules(rules)
    policies = lists.cast_lists(device) | lists.custom_rules(device)
    return frame(
        {
            "op": [str(find_op(name)) for name in policies],
            "policy": [rule.name for rule in policies.values()],
            "dtype": [_fixed_dtype(rule) for rule in policies.values()],
        }
    )


def _fixed_dtype(rule: lists.Policy) -> str | None:
    if rule.name == lists.OWN_RULE:
        return rule.detail and name_of(rule.detail)
    return "float32" if rule.name in (lists.FLOAT32, lists.SET_DTYPE, lists.APPEND_DTYPE) else None
