"""Torch's own test entries for CUDA's autocast, as calls with the dtype that CUDA gives."""

import torch
from torch.testing._internal.autocast_test_lists import AutocastTestLists
from torch.utils._pytree import tree_map_only

HOMES = {"torch": torch, "nn": torch._C._nn, "linalg": torch._C._linalg, "methods": torch.Tensor}


def entries(half):
    """(name, function, args, kwargs, dtype). The lists are written for float16."""
    for title, group in vars(AutocastTestLists("cpu")).items():
        if title == "banned":
            continue
        for name, args, *rest in group:
            if name == "einsum":  # Its entry holds the equation apart, and operands that do not fit it.
                args, rest = ("ij,jk->ik", *rest[0]), []
            kwargs = next((extra for extra in rest if isinstance(extra, dict)), {})
            stated = next((extra for extra in rest if isinstance(extra, torch.dtype)), None)
            dtype = torch.bool if name == "equal" else stated or (half if title.endswith("fp16") else torch.float32)
            args = tree_map_only(torch.Tensor, lambda t: t.to(half) if t.dtype is torch.float16 else t, args)
            yield name, getattr(HOMES[title.partition("_")[0]], name), args, kwargs, dtype


def banned():
    return [(getattr(home, name), args) for name, args, home in AutocastTestLists("cpu").banned]
