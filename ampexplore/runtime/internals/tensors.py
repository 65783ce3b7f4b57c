"""What torch notes on a tensor beside its values."""

from __future__ import annotations

from typing import Any

import torch

from .compat import C


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor, or a view of it, has been written. This raises for an inference tensor."""
    return tensor._version


def version_if_counted(tensor: torch.Tensor) -> int | None:
    """The same, but None for an inference tensor, whose writes torch does not count."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    C._autograd._unsafe_set_version_counter([tensor], [version])


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of, or None."""
    return tensor._base


def base_or_self(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor._base
    return tensor if base is None else base


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it stands for zeros and has no memory, as some of autograd's gradients do."""
    return tensor._is_zerotensor()


def are_aliases(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether they share memory, or would if they were not fake."""
    return C._is_alias_of(one, other)


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """The elements that a sparse or nested tensor holds. It need not be coalesced."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def gradient_hooks_of(tensor: torch.Tensor) -> list[Any]:
    """Those that see its gradient, and those that run once that has been added to `.grad`."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hook for table in tables if table for hook in table.values()]


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Have a tensor of a subclass count as an `nn.Parameter`."""
    tensor._is_param = True


def claiming_device(kind: Any, meta: torch.Tensor, device: torch.device) -> Any:
    """A meta tensor as one of this subclass, which is dispatched as if it lay on the device."""
    return torch.Tensor._make_subclass(kind, meta, False, dispatch_device=True, device_for_backend_keys=device)
