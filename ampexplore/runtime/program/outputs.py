"""What counts as the result of a run, and a small sample of it by which a later run can be recognised."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..internals.dispatcher import unobserved
from ..internals.structures import all_tensors, named_tensors
from ..stats.ranges import has_plain_values

_SAMPLE = 4096


def outputs_in(output: Any) -> dict[str, torch.Tensor]:
    """Its tensors and numbers, by their place. Plain objects, such as caches, count only if there is nothing else."""
    found = dict(named_tensors(output, "output")) or dict(all_tensors(output, "output"))
    for path, leaf in pytree.tree_leaves_with_path(output, is_leaf=_met_before()):
        is_numpy = type(leaf).__module__ == "numpy" and getattr(getattr(leaf, "dtype", None), "char", "?") in "efd"
        if isinstance(leaf, float) or is_numpy:
            numbers = leaf.copy() if is_numpy else leaf  # Torch refuses negative strides.
            found[f"output{pytree.keystr(path)}"] = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        elif type(leaf) in (int, bool) and abs(leaf) < 2**63:
            found[f"output{pytree.keystr(path)}"] = torch.tensor(leaf, device="cpu")
    return found


def sample_of(outputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Evenly spaced elements of each dense output. They stay on its device, so that nothing waits for them."""
    with unobserved():
        return {
            name: tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE | 1].clone()
            for name, tensor in outputs.items()
            if has_plain_values(tensor)
        }


def _met_before() -> Any:
    """A list or a dict may hold itself."""
    met: set[int] = set()

    def is_leaf(item: Any) -> bool:
        is_known = id(item) in met
        if isinstance(item, (list, dict)):
            met.add(id(item))
        return is_known

    return is_leaf
