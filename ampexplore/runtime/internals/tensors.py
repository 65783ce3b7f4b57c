"""What torch notes on a tensor beside its values."""

from __future__ import annotations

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
