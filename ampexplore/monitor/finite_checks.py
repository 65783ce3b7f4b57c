"""The cheap checks that are made at every watched step."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import torch

from ..runtime.internals.autograd import AccumulateGrad
from ..runtime.internals.compat import HALF_DTYPES
from ..runtime.internals.compiled_autograd import is_compiled_autograd_on
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.kernels import norm_of_each
from ..runtime.internals.ranks import local
from ..runtime.internals.structures import named_tensors
from ..runtime.internals.tensors import stored_values

_RECENT_STEPS, _LEAST_STEPS = 50, 5


class Spikes:
    """Tells when a loss or a gradient norm is `factor` times the median of the steps before."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._recent: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_STEPS))

    def of(self, what: str, value: float, series: int) -> str:
        """What has happened, or nothing. A value is compared with those of its own `series`."""
        recent = self._recent[what, series]
        usual = statistics.median(recent) if len(recent) >= _LEAST_STEPS else 0.0
        recent.append(value)
        if 0 < usual * self._factor <= value:
            return f"{what} is {value:.4g}, which is {value / usual:.3g} times its recent median"
        return ""


class GradientChecks:
    """Reads the gradients of one backward pass as it makes them, since ZeRO and Megatron leave none in `.grad`.

    It sees this rank's own, before any reduction. `leaves` are the tensors that get them.
    """

    def __init__(self, with_norm: bool) -> None:
        self.leaves: list[torch.Tensor] = []
        self._with_norm = with_norm
        self._totals: list[torch.Tensor] = []
        self._handles: list[Any] = []
        self._read_later: list[torch.Tensor] = []

    def listen(self, nodes: Iterable[Any]) -> None:
        """These autograd nodes are about to run."""
        is_compiled = is_compiled_autograd_on()  # It would trace our hooks.
        for node in nodes:
            if isinstance(node, AccumulateGrad):
                leaf = node.variable
                self.leaves.append(leaf)
                if not is_compiled:
                    self._handles.append(node.register_prehook(self.read))
                # A sum in half precision may overflow where no term does.
                if is_compiled or (leaf.dtype in HALF_DTYPES and leaf.grad is not None):
                    self._read_later.append(leaf)

    def read(self, gradients: Iterable[torch.Tensor | None]) -> None:
        with unobserved():
            self._totals += [_total(tensor, self._with_norm) for tensor in gradients if tensor is not None]

    def close(self, weights: Iterable[torch.Tensor] = ()) -> None:
        """Backward has ended. Any of these `weights` that a nested backward has served is read now."""
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        heard = set(map(id, self.leaves))
        with unobserved():
            later = [leaf.grad for leaf in (*self._read_later, *(w for w in weights if id(w) not in heard))]
        self.read(later)

    def were_taken(self) -> bool:
        """Whether some hook has moved the gradients elsewhere."""
        with unobserved():
            return bool(self._totals and self.leaves) and all(leaf.grad is None for leaf in self.leaves)

    def size(self) -> float:
        """Their norm, if that was asked for. In any case it is finite only if they all are."""
        return _combined(self._totals)


def all_finite(tensors: Iterable[torch.Tensor | None]) -> bool:
    """One pass over this rank's part of the tensors, and one wait for each device."""
    with unobserved():
        present = [_values(tensor) for tensor in tensors if tensor is not None]
        on_devices = [tensor for tensor in present if not tensor.is_cpu and tensor.numel()]
        totals = list(map(partial(_total, with_norm=False), (tensor for tensor in present if tensor.is_cpu)))
        totals += norm_of_each(on_devices) if on_devices else ()
        # A total may overflow where no element has, so only a finite one is taken at its word.
        return math.isfinite(_combined(totals)) or all(tensor.isfinite().all() for tensor in present)


def has_nan_or_overflow(output: Any) -> bool:
    """Minus infinity is how code says "masked"."""
    with unobserved():
        tensors = [local(t).detach() for _, t in named_tensors(output) if t.is_floating_point() and t.numel()]
        return any(not float(tensor.max()) < math.inf for tensor in tensors)


def number_in(loss: torch.Tensor) -> float:
    with unobserved():
        return float(local(loss).detach().float().sum())


def _values(tensor: torch.Tensor) -> torch.Tensor:
    tensor = local(tensor).detach()
    if tensor.layout != torch.strided:
        tensor = stored_values(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _total(tensor: torch.Tensor, with_norm: bool) -> torch.Tensor:
    """It stays on the tensor's device."""
    values = _values(tensor)
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    return torch.linalg.vector_norm(values, dtype=dtype) if with_norm else values.sum(dtype=dtype)


def _combined(totals: list[torch.Tensor]) -> float:
    groups = defaultdict(list)
    for total in totals:
        groups[total.device, total.dtype].append(total)
    with unobserved():
        return math.hypot(*(number for group in groups.values() for number in torch.stack(group).tolist()))
