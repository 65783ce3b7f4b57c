"""The memory behind a tensor."""

import torch

from .compat import C
from .fakes import FakeTensor


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The memory of a dense tensor. Sparse, nested and wrapper tensors have none of their own."""
    if not is_dense(tensor) and not (isinstance(tensor, FakeTensor) and tensor.layout is torch.strided):
        return None
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # functorch's wrappers
        return None


def address_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, for as long as they live."""
    storage = storage_of(tensor)
    return tensor._cdata if storage is None else storage._cdata


def storage_id(storage: torch.UntypedStorage) -> int:
    """The `address_of` the tensors that lie in this storage."""
    return storage._cdata


def count_tensors_in(storage: torch.UntypedStorage) -> int:
    """How many tensors share a storage, with those that Python has no object for."""
    return C._storage_Use_Count(storage._cdata) - 1  # Python's object for the storage counts too.


def is_dense(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not tensor.is_nested
        and type(tensor).__torch_dispatch__ is C._disabled_torch_dispatch_impl
    )
