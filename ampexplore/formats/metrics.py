"""How far the outputs of a run with cheap formats are from float32's."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..analysis.masks import Masks
from ..diagnose.reruns import Reruns
from ..diagnose.results import measure_results
from ..rerun.rerun import Rerun
from ..runtime.internals.structures import map_tensors
from ..runtime.stats.distance import mismatches

Metric = Callable[[Any, Any], Any] | str | None


def logits_in(outputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The outputs that have that word in their names, or else all floating ones that are no scalars."""
    floats = {name: tensor for name, tensor in outputs.items() if tensor.is_floating_point() and tensor.dim()}
    if not floats:
        raise ValueError("metric='kl' needs logits, and the code returns no floating tensor with a dimension.")
    return {name: tensor for name, tensor in floats.items() if "logits" in name} or floats


class Score(NamedTuple):
    """`output` is the one that has this error, if there are several and the metric is not the user's."""

    error: float
    output: str = ""


def error_by(metric: Metric, run: Rerun, reruns: Reruns) -> Score:
    reference, device = reruns.reference, reruns.program.settings.device
    if run.exception:
        return Score(math.inf)
    if callable(metric):
        error = float(metric(*_back_on(device, (reference.returned, run.returned))))
        return Score(math.inf if math.isnan(error) else error)
    if metric == "kl":
        heads = logits_in(reference.outputs)
        is_named = sum(tensor.dim() > 0 for tensor in reference.outputs.values()) > 1
        return max(Score(_divergence(head, run.outputs.get(name)), name * is_named) for name, head in heads.items())
    return _worst_output(run, reference, reruns.masks)


def _divergence(wanted: torch.Tensor, logits: torch.Tensor | None) -> float:
    if logits is None or logits.shape != wanted.shape:
        return math.inf
    exact, mine = (tensor.float().log_softmax(-1).to(wanted.device) for tensor in (wanted, logits))
    error = float((exact.exp() * (exact - mine)).where(exact > -math.inf, 0).sum(-1).mean()) if wanted.numel() else 0.0
    return math.inf if math.isnan(error) else error


def _worst_output(run: Rerun, reference: Rerun, masks: Masks) -> Score:
    """As the judge measures it, but integers count as the share that changes, however close the choices were."""
    measured = measure_results(Rerun(run.outputs), Rerun(reference.outputs), masks)
    scores = []
    for name, wanted in reference.outputs.items():
        error = measured["output", name].error
        if not (wanted.is_floating_point() or wanted.is_complex()):
            error = mismatches(run.outputs.get(name), wanted) / max(wanted.numel(), 1)
        scores.append(Score(error, name if len(reference.outputs) > 1 else ""))
    return max(scores, default=Score(0.0))


def _back_on(device: str, returned: Any) -> Any:
    """The user's metric may have labels on the device. Where that has no room, it gets the outputs on the host."""
    try:
        return map_tensors(lambda tensor: tensor.to(device) if tensor.is_cpu and tensor.dim() else tensor, returned)
    except torch.OutOfMemoryError:
        return map_tensors(torch.Tensor.cpu, returned)
