"""How far a result is from the float32 run's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from .masks import LEAST_MASK, MASK_IN_FLOAT32, MASK_IN_HALF, masks_in

_CHUNK = 1 << 18  # Elements: small enough to stay in the CPU's cache.


@dataclass(slots=True)
class Distance:
    """Sums of squares over any number of tensors: of the differences, and of the reference."""

    difference: float = 0.0
    reference: float = 0.0

    def __iadd__(self, other: Distance) -> Distance:
        self.difference += other.difference
        self.reference += other.reference
        return self

    @property
    def relative(self) -> float:
        if not self.difference:
            return 0.0
        return math.sqrt(self.difference / self.reference) if self.reference else math.inf


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The elements of any tensor as a dense, real one."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def chunks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Its elements in pieces, so that arithmetic on them takes little memory."""
    flat, size = plain(tensor).reshape(-1), _CHUNK if tensor.is_cpu else _CHUNK << 6
    return flat.split(size) if len(flat) > size else (flat,)


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def without_masks(value: torch.Tensor, reference: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The difference and the reference, with zeros where both hold a mask or the same inf or NaN."""
    value, reference = at_least_float32(value), at_least_float32(reference)
    if extreme(reference) < LEAST_MASK:
        return value - reference, reference
    masked = (reference.abs() > MASK_IN_FLOAT32) & (value * reference.sign() > MASK_IN_HALF)
    if (is_minus_inf := value.isneginf()).any():  # Float16 makes that of a mask such as -1e9.
        masked |= is_minus_inf & masks_in(reference)
    masked |= reference.isnan() & value.isnan()
    return (value - reference).masked_fill_(masked, 0), reference.masked_fill(masked, 0)


def squares(tensor: torch.Tensor) -> float:
    """The sum of squares, also where it is outside float32's range."""
    flat = tensor.reshape(-1)
    total = torch.dot(flat, flat).item()
    if 1e-30 < total < math.inf or not flat.numel():
        return total
    largest = flat.abs().max().item()
    if not 0 < largest < math.inf:
        return largest
    flat = flat / largest
    return torch.dot(flat, flat).item() * largest * largest


def distance(value: torch.Tensor, reference: torch.Tensor) -> Distance:
    """Infinite where the shapes differ, or where only one of the two is inf or NaN."""
    value, reference = plain(value), plain(reference)
    if value.shape != reference.shape:
        return Distance(math.inf, 0.0)
    total = Distance()
    for part, wanted in zip(chunks(value), chunks(reference), strict=True):
        wanted = at_least_float32(wanted)
        found = Distance(squares(at_least_float32(part) - wanted), squares(wanted))
        if not found.difference + found.reference < MASK_IN_FLOAT32**2:
            difference, wanted = without_masks(part, wanted)
            found = Distance(squares(difference), squares(wanted.nan_to_num(0, 0, 0)))
        total += found if math.isfinite(found.difference) else Distance(math.inf, found.reference)
    return total


def mutual_distance(x: torch.Tensor, y: torch.Tensor) -> Distance:
    """Relative to `x`, where neither is the other's reference. Two masks are equal, and so is the same inf or NaN."""
    x, y = plain(x), plain(y).to(x.device)
    if extreme(x) < LEAST_MASK and extreme(y) < LEAST_MASK:
        return distance(y, x)
    x, y = at_least_float32(x), at_least_float32(y)
    is_mask = masks_in(x) & masks_in(y)
    apart = squares((y - x).masked_fill_(is_mask | (x == y) | (x.isnan() & y.isnan()), 0))
    return Distance(math.inf if math.isnan(apart) else apart, squares(x.masked_fill(is_mask | ~x.isfinite(), 0)))


def relative_error(values: Mapping[str, torch.Tensor], reference: Mapping[str, torch.Tensor]) -> float:
    """The relative L2 distance of all these tensors together. A missing one counts as zeros.

    Integers count only where there is nothing else, as the share of them that differ.
    """
    floats = {name: t for name, t in reference.items() if t.is_floating_point() or t.is_complex()}
    if reference and not floats:
        wrong = sum(mismatches(values.get(name), tensor) for name, tensor in reference.items())
        return wrong / max(1, sum(tensor.numel() for tensor in reference.values()))
    total = Distance()
    for name, tensor in floats.items():
        total += distance(values[name] if name in values else torch.zeros_like(tensor), tensor)
    return total.relative


def total_norm(tensors: Mapping[str, torch.Tensor]) -> float:
    return math.sqrt(sum(squares(at_least_float32(plain(tensor))) for tensor in tensors.values()))


def extreme(tensor: torch.Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    if not (elements := plain(tensor)).numel():
        return 0.0
    low, high = torch.aminmax(elements if elements.element_size() > 1 else elements.float())
    return max(-low.item(), high.item())


def is_finite(tensor: torch.Tensor) -> bool:
    return not (elements := plain(tensor)).is_floating_point() or math.isfinite(extreme(elements))


def max_abs(tensor: torch.Tensor) -> float:
    """The largest magnitude that is no mask, inf or NaN."""
    if (largest := extreme(tensor)) < MASK_IN_FLOAT32:
        return largest
    sizes = at_least_float32(plain(tensor)).abs()
    return sizes.where(sizes < MASK_IN_FLOAT32, 0).max().item()


def mismatches(value: torch.Tensor | None, reference: torch.Tensor) -> int:
    if value is None or value.shape != reference.shape:
        return reference.numel()
    return int((plain(value) != plain(reference)).sum())
