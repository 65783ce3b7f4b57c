"""The ops in which CUDA reads a CPU tensor of no dimensions as it reads a Python number: in float32."""

from __future__ import annotations

import torch

from ..internals.compat import HALF_DTYPES
from ..internals.ops import Args, Kwargs, Op, tensors_among
from ..internals.storage import is_dense
from .host import is_host_scalar

# The positions at which each op does so. Elsewhere, as in a numerator or in `lerp`, CUDA rounds the number.
_POSITIONS = {
    name + suffix: positions
    for names, positions in (
        ("add sub rsub mul", (0, 1)),
        ("div _foreach_add _foreach_mul _foreach_div", (1,)),
    )
    for name in names.split()
    for suffix in ("", "_")
}


def half_beside_scalar(op: Op, args: Args, kwargs: Kwargs) -> torch.dtype | None:
    """The half-precision dtype of the other tensors, if the op has such a scalar and gives that dtype."""
    for position in _POSITIONS.get(op.base, ()):
        scalar = args[position]
        if not is_host_scalar(scalar) or scalar.is_complex():
            continue
        others = [tensor for tensor in tensors_among(args, kwargs.values()) if tensor is not scalar]
        dtypes = {tensor.dtype for tensor in others}
        # A tensor with dimensions decides the result's dtype. One without is promoted, and nothing is rounded.
        if len(dtypes) == 1 and all(is_dense(tensor) and tensor.dim() for tensor in others):
            dtype = dtypes.pop()
            return dtype if dtype in HALF_DTYPES else None
    return None
