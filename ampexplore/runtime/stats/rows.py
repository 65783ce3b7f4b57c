"""A row of statistics for each tensor, taken without waiting for its device and read after the run."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Literal, NamedTuple, get_args

import torch

from . import aten, fused
from .buffer import CHUNK, Part, StreamBuffer, Tally
from .usage import gpus_in_use

Special = Literal["-inf", "+inf", "nan"]
_SPECIALS: tuple[Special, ...] = get_args(Special)


class StatisticsRow(NamedTuple):
    """What is known of a tensor's elements. Complex numbers count as their magnitudes.

    low, high: the least and the greatest finite element, or None if there is none.
    nonfinite: how many elements are NaN or infinite.
    special: the worst of those, where NaN is worse than +inf, and +inf worse than -inf.
    typical: the median magnitude of the finite, nonzero elements in a sample. Integers have none.
    zeros: how many elements are zero, if that was asked for.
    flushed: for a cast, how many nonzero elements became zero.
    moved: for a cast, the most that an element changed if all were whole numbers, and otherwise 0.
    """

    low: float | None
    high: float | None
    nonfinite: int
    special: Special | None
    typical: float | None
    zeros: int | None
    flushed: int | None
    moved: float | None


class _Ticket(NamedTuple):
    parts: list[Part]
    has_zeros: bool
    is_cast: bool


class DeviceRows:
    """Measures tensors on any devices, streams and threads. Dispatch modes and autograd must be off.

    `lost` is set by `fetch` if a device no longer answers, as after a device-side assert.
    """

    def __init__(self, chunk_size: int = CHUNK) -> None:
        self.lost = False
        self._chunk_size = chunk_size
        self._buffers: dict[Any, StreamBuffer] = {}
        self._tickets: list[_Ticket] = []
        self._lock = threading.RLock()

    def prepare(self, device: torch.device) -> None:
        """Compile and check the Triton kernel now. Otherwise `measure` waits for that, once for each dtype.

        "cuda" with no index means the GPUs that are in use, which the current one need not be.
        """
        devices = gpus_in_use() if device == torch.device("cuda") else [device]
        for one in devices:
            if not _in_cuda_graph(one):
                for variant in fused.VARIANTS:
                    fused.is_trusted(one, variant)

    def measure(
        self, tensor: torch.Tensor, source: torch.Tensor | None = None, count_zeros: bool = False
    ) -> int | None:
        """The index of the tensor's row in `fetch()`, or None if it cannot be measured.

        The tensor must be dense and not empty. `source` is the tensor of which it is a cast.
        """
        if not _can_measure(tensor):
            return None
        if source is not None and not _can_compare(tensor, source):
            source = None
        with self._lock:
            try:
                parts = self._launch(tensor, source, count_zeros)
            except (torch.OutOfMemoryError, torch.AcceleratorError):  # If it lasts, the user's next op raises it.
                return None
            self._tickets.append(_Ticket(parts, count_zeros, source is not None))
            return len(self._tickets) - 1

    def send(self, device: torch.device) -> None:
        """Start copying the current stream's rows to the host, so that they survive a device-side assert."""
        with self._lock:
            if not _in_cuda_graph(device) and (buffer := self._buffers.get(_stream(device))):
                with contextlib.suppress(torch.AcceleratorError):
                    buffer.send()

    def fetch(self) -> list[StatisticsRow | None]:
        """Wait for the devices, and give the row of each ticket. A row that never reached the host is None."""
        with self._lock:
            for buffer in self._buffers.values():
                try:
                    buffer.receive()
                except RuntimeError:
                    self.lost = True
                    for chunk in buffer.chunks:
                        chunk.abandon()
            return [_row(ticket) for ticket in self._tickets]

    def _launch(self, tensor: torch.Tensor, source: torch.Tensor | None, count_zeros: bool) -> list[Part]:
        buffer = self._buffer(tensor.device)
        if source is None:
            return fused.measure(buffer, tensor, None) or aten.measure(buffer, tensor, count_zeros)
        return fused.measure(buffer, tensor, source) or [
            *self._launch(tensor, None, count_zeros),
            *aten.measure_cast(self._buffer(source.device), tensor, source),
        ]

    def _buffer(self, device: torch.device) -> StreamBuffer:
        if (buffer := self._buffers.get(stream := _stream(device))) is None:
            buffer = self._buffers[stream] = StreamBuffer(device, self._chunk_size)
        return buffer


def row_now(
    tensor: torch.Tensor, source: torch.Tensor | None = None, count_zeros: bool = False
) -> StatisticsRow | None:
    """Measure one tensor and wait for its row. It is None if the tensor cannot be measured."""
    rows = DeviceRows(chunk_size=2)
    ticket = rows.measure(tensor, source, count_zeros)
    return None if ticket is None else rows.fetch()[ticket]


def _row(ticket: _Ticket) -> StatisticsRow | None:
    if not all(chunk.has_arrived(index) for chunk, index, _ in ticket.parts):
        return None
    tally = Tally.of(ticket.parts)
    has_finite = tally.low <= tally.high
    return StatisticsRow(
        low=tally.low + 0.0 if has_finite else None,  # Kernels differ in which zero is less, so -0.0 becomes 0.0.
        high=tally.high + 0.0 if has_finite else None,
        nonfinite=tally.nonfinite,
        special=_SPECIALS[tally.worst] if tally.nonfinite else None,
        typical=tally.typical,
        zeros=tally.zeros if ticket.has_zeros else None,
        flushed=tally.flushed if ticket.is_cast else None,
        moved=tally.moved if ticket.is_cast else None,
    )


def _can_measure(tensor: torch.Tensor) -> bool:
    return aten.is_measurable(tensor.dtype) and not _in_cuda_graph(tensor.device)


def _can_compare(result: torch.Tensor, source: torch.Tensor) -> bool:
    return source.shape == result.shape and _can_measure(source) and not (source.is_complex() or result.is_complex())


def _in_cuda_graph(device: torch.device) -> bool:
    """Our kernels must not become a part of a graph that the user is recording."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _stream(device: torch.device) -> torch.Stream | torch.device:
    return device if device.type in ("cpu", "mps") else torch.accelerator.current_stream(device)
