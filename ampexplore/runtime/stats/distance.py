"""How far a result is from the float32 run's.

Reading a number from an accelerator makes Python wait for it. So these functions only start the work there, and give a
`Later`. Start all that you need before you call the first, and there is one wait for them all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import torch

from ...analysis.masks import NO_MASK
from ..memory.host import moved, read_later
from ..memory.room import piece_size

_CHUNK = 1 << 18  # Elements: small enough to stay in the CPU's cache.

T = TypeVar("T")
Later = Callable[[], T]


class Distance:
    """Sums of squares over any number of tensors: of the differences, and of the reference.

    Adding distances does not wait for a device. Reading one does.
    """

    __slots__ = ("_difference", "_pending", "_reference")

    def __init__(self, difference: float = 0.0, reference: float = 0.0) -> None:
        self._difference, self._reference = difference, reference
        self._pending: list[Later[Distance]] = []

    @classmethod
    def later(cls, read: Later[Distance]) -> Distance:
        found = cls()
        found._pending.append(read)
        return found

    def __iadd__(self, other: Distance) -> Distance:
        self._difference += other._difference
        self._reference += other._reference
        self._pending += other._pending
        return self

    @property
    def difference(self) -> float:
        self._read()
        return self._difference

    @property
    def reference(self) -> float:
        self._read()
        return self._reference

    @property
    def relative(self) -> float:
        if not self.difference:
            return 0.0
        return math.sqrt(self.difference / self.reference) if self.reference else math.inf

    def _read(self) -> None:
        pending, self._pending = self._pending, []
        for read in pending:
            self += read()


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
    return _split(plain(tensor), tensor.device)


def paired_chunks(x: torch.Tensor, y: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matching pieces of two tensors of one size. If only one is on an accelerator, the other's pieces go there."""
    device = y.device if x.is_cpu else x.device
    for pair in zip(_split(plain(x), device), _split(plain(y), device), strict=True):
        first, second = (moved(piece, device) for piece in pair)
        yield first, second


def _split(tensor: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, ...]:
    flat, size = tensor.reshape(-1), _CHUNK if device.type == "cpu" else piece_size()
    return flat.split(size) if len(flat) > size else (flat,)


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def without_masks(value: torch.Tensor, reference: torch.Tensor, edge: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The difference and the reference, with zeros where both hold the same inf or NaN, or a mask beyond `edge`."""
    if value.device != reference.device:
        value, reference = value.cpu(), reference.cpu()
    value, reference = at_least_float32(value), at_least_float32(reference)
    if value.is_cpu and extreme(reference) < abs(edge):
        return value - reference, reference
    masked = (reference.isinf() & (value == reference)) | (reference.isnan() & value.isnan())
    if edge != NO_MASK:
        masked |= _is_beyond(value, edge) & _is_beyond(reference, edge)
    return (value - reference).masked_fill_(masked, 0), reference.masked_fill(masked, 0)


def _is_beyond(tensor: torch.Tensor, edge: float) -> torch.Tensor:
    return tensor <= edge if edge < 0 else tensor >= edge


def squares(tensor: torch.Tensor) -> float:
    return squares_later(tensor)()


def squares_later(tensor: torch.Tensor) -> Later[float]:
    """The sum of squares, also where it is outside float32's range. It is taken in pieces, to need little memory."""
    readings = [_squares_of_piece(at_least_float32(piece)) for piece in chunks(tensor) if piece.numel()]
    return lambda: sum((read() for read in readings), 0.0)


def _squares_of_piece(flat: torch.Tensor) -> Later[float]:
    if flat.is_cpu:  # Here a look at the plain sum costs nothing.
        total = torch.dot(flat, flat).item()
        if 1e-30 < total < math.inf:
            return lambda: total
    return _scaled_squares(flat)


def _scaled_squares(flat: torch.Tensor) -> Later[float]:
    largest = torch.linalg.vector_norm(flat, math.inf)
    scaled = flat / largest
    read = read_later(largest, torch.dot(scaled, scaled))

    def unscaled() -> float:
        largest, total = read()
        return total * largest * largest if 0 < largest < math.inf else largest

    return unscaled


def distance(value: torch.Tensor, reference: torch.Tensor, edge: float = NO_MASK) -> Distance:
    """Infinite where the shapes differ, or where only one of the two is inf or NaN. Masks begin at `edge`."""
    value, reference = plain(value), plain(reference)
    if value.shape != reference.shape:
        return Distance(math.inf, 0.0)
    total = Distance()
    for part, wanted in paired_chunks(value, reference):
        total += _distance_of_piece(part, at_least_float32(wanted), edge)
    return total


def _distance_of_piece(part: torch.Tensor, wanted: torch.Tensor, edge: float) -> Distance:
    if part.is_cpu and edge == NO_MASK:  # Here a look at the sums costs nothing, and mostly spares the search for inf.
        found = Distance(squares(at_least_float32(part) - wanted), squares(wanted))
        if math.isfinite(found.difference + found.reference):
            return found
    difference, wanted = without_masks(part, wanted, edge)
    apart, size = squares_later(difference), squares_later(wanted.nan_to_num(0, 0, 0))
    return Distance.later(lambda: Distance(apart() if math.isfinite(apart()) else math.inf, size()))


def total_norm(tensors: Mapping[str, torch.Tensor]) -> float:
    return math.sqrt(sum(squares_of_each(tensors).values()))


def squares_of_each(tensors: Mapping[str, torch.Tensor]) -> dict[str, float]:
    readings = {name: squares_later(tensor) for name, tensor in tensors.items()}
    return {name: read() for name, read in readings.items()}


def extreme(tensor: torch.Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    return extreme_later(tensor)()


def extreme_later(tensor: torch.Tensor) -> Later[float]:
    if not (elements := plain(tensor)).numel():
        return lambda: 0.0
    low, high = torch.aminmax(elements if elements.element_size() > 1 else elements.float())
    if elements.is_cpu:
        largest = max(-low.item(), high.item())
        return lambda: largest
    read = read_later(low, high)
    return lambda: max(-read()[0], read()[1])


def is_finite(tensor: torch.Tensor) -> bool:
    return all_finite_later([tensor])()


def all_finite_later(tensors: Iterable[torch.Tensor]) -> Later[bool]:
    readings = [extreme_later(elements) for elements in map(plain, tensors) if elements.is_floating_point()]
    return lambda: all(math.isfinite(read()) for read in readings)


def max_abs_later(tensor: torch.Tensor, edge: float) -> Later[float]:
    """The largest magnitude that is no inf, no NaN, and no mask beyond `edge`."""
    if tensor.is_cpu or not tensor.numel():
        largest = extreme(tensor)
        if largest < abs(edge):
            return lambda: largest
    pieces = (at_least_float32(piece) for piece in chunks(tensor))
    data = (piece.masked_fill(_is_beyond(piece, edge), 0).nan_to_num_(0, 0, 0) for piece in pieces)
    read = read_later(*(piece.abs_().max() for piece in data))
    return lambda: max(read())


def mismatches(value: torch.Tensor | None, reference: torch.Tensor) -> int:
    return mismatches_later(value, reference)()


def mismatches_later(value: torch.Tensor | None, reference: torch.Tensor) -> Later[int]:
    if value is None or value.shape != reference.shape:
        count = reference.numel()
        return lambda: count
    read = read_later(*((x != y).sum() for x, y in paired_chunks(value, reference)))
    return lambda: int(sum(read()))
