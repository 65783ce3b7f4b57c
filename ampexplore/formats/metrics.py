"""How far the outputs of a run with cheap formats are from float32's."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..rerun.rerun import Rerun
from ..runtime.internals.structures import map_tensors
from ..runtime.stats.distance import relative_error

Metric = Callable[[Any, Any], Any] | str | None


def logits_in(outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The output of that name, or else the first floating one that is no scalar."""
    floats = {name: tensor for name, tensor in outputs.items() if tensor.is_floating_point() and tensor.dim()}
    if not floats:
        raise ValueError("metric='kl' needs logits, and the code returns no floating tensor with a dimension.")
    return next((tensor for name, tensor in floats.items() if "logits" in name), next(iter(floats.values())))


class Measured(NamedTuple):
    """`output` is the one that has this error, if there are several and no metric."""

    error: float
    output: str = ""


def error_by(metric: Metric, run: Rerun, reference: Rerun, device: str) -> Measured:
    """`device` is the kind on which the code ran."""
    if run.exception:
        return Measured(math.inf)
    if callable(metric):
        error = float(metric(*_back_on(device, (reference.returned, run.returned))))
    elif metric == "kl":
        exact, mine = (logits_in(one.outputs).float().log_softmax(-1) for one in (reference, run))
        mine = mine.to(exact.device)
        error = float((exact.exp() * (exact - mine)).where(exact > -math.inf, 0).sum(-1).mean())
    else:
        return _worst_output(run, reference)
    return Measured(math.inf if math.isnan(error) else error)


def _worst_output(run: Rerun, reference: Rerun) -> Measured:
    errors = [Measured(relative_error(run.outputs, {name: tensor}), name) for name, tensor in reference.outputs.items()]
    worst = max(errors, default=Measured(0.0))
    return worst if len(errors) > 1 else Measured(worst.error)


def _back_on(device: str, returned: Any) -> Any:
    """The user's metric may have labels on the device. Where that has no room, it gets the outputs on the host."""
    try:
        return map_tensors(lambda tensor: tensor.to(device) if tensor.is_cpu and tensor.dim() else tensor, returned)
    except torch.OutOfMemoryError:
        return map_tensors(torch.Tensor.cpu, returned)
