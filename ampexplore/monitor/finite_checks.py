"""The cheap checks that `watch` makes at every step."""

from __future__ import annotations

import gc
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..runtime.internals.compat import C
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.ranks import local
from ..runtime.internals.structures import named_tensors
from ..runtime.program.program import ONE_AT_A_TIME
from ..runtime.program.run import leaves_of, nodes_behind

_RECENT_STEPS, _LEAST_STEPS = 50, 5


class Spikes:
    """Tells when a loss or a gradient norm is `factor` times the median of the steps before. With None, never."""

    def __init__(self, factor: float | None) -> None:
        self._factor = factor
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_STEPS))

    def judge(self, loss: float, norm: Callable[[], float]) -> str:
        return self.of("the loss", loss) or self.of("the gradient norm", norm()) if self._factor else ""

    def of(self, what: str, value: float) -> str:
        """What has happened, or nothing."""
        recent = self._recent[what]
        usual = statistics.median(recent) if len(recent) >= _LEAST_STEPS else 0.0
        recent.append(value)
        if self._factor and 0 < usual * self._factor <= value:
            return f"{what} is {value:.4g}, which is {value / usual:.3g} times its recent median"
        return ""


def gradient_norm(gradients: Iterable[torch.Tensor]) -> float:
    with unobserved():
        parts = [t._values() if t.is_sparse else t.detach() for t in map(local, gradients)]
        return float(torch.nn.utils.get_total_norm(parts)) if parts else 0.0


def scale_left_by(stepper: Any) -> float:
    """What a scaler's gradients are multiplied by when its `step` is called, unless the loop has unscaled them."""
    states = getattr(stepper, "_per_optimizer_states", None)
    is_scaled = states is not None and not any(state["stage"].name == "UNSCALED" for state in states.values())
    return float(stepper.get_scale()) if is_scaled else 1.0


def has_nan_or_overflow(output: Any) -> bool:
    """Minus infinity is how code says "masked"."""
    with unobserved():
        tensors = [local(t).detach() for _, t in named_tensors(output) if t.is_floating_point() and t.numel()]
        return any(not float(tensor.max()) < math.inf for tensor in tensors)


def loss_in(output: Any) -> torch.Tensor:
    """The output itself, its `loss` entry, or its first scalar, preferring those that need a gradient."""
    entry = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, (tuple, list)) else ()
    for candidate in (output, entry, *sorted(parts, key=lambda part: not getattr(part, "requires_grad", False))):
        if isinstance(candidate, torch.Tensor) and candidate.is_floating_point() and candidate.numel() == 1:
            return candidate
    got = f"a tensor of shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else type(output).__name__
    raise TypeError(
        f"ax.watch found no scalar loss in what the code returned ({got}). Watch a function that computes it, "
        "as in ax.watch(lambda x, y: criterion(model(x), y))."
    )


def leaves_behind(loss: torch.Tensor) -> list[torch.Tensor]:
    """The parameters that a loss depends on, including those that no name leads to."""
    return [leaf for leaf in leaves_of([], nodes_behind([loss])) if isinstance(leaf, torch.nn.Parameter)]


def owners_of(parameters: list[torch.Tensor]) -> list[torch.nn.Module]:
    """The modules that hold any of these parameters, at any depth. It searches the whole heap."""
    wanted = set(map(id, parameters))
    modules = (thing for thing in gc.get_objects() if issubclass(type(thing), torch.nn.Module)) if wanted else ()
    return [m for m in modules if "_modules" in vars(m) and not wanted.isdisjoint(map(id, m.parameters()))]


def is_capturing() -> bool:
    return ONE_AT_A_TIME.locked()


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """One pass over this rank's part of the tensors, and one wait for each device."""
    groups = defaultdict(list)
    with unobserved():
        for tensor in map(local, tensors):
            groups[tensor.device].append(tensor._values() if tensor.is_sparse else tensor.detach())
        # A total may overflow where no element has, so only a finite one is taken at its word.
        return all(_total_is_finite(group) or all(t.isfinite().all() for t in group) for group in groups.values())


def after_backward(loss: torch.Tensor, then: Callable[[torch.Tensor], None]) -> None:
    """Call `then` with the gradient of the loss, which is its scale, when a backward pass through it has ended."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def on_gradient(seed: torch.Tensor) -> None:
        queue(lambda: queue(lambda: then(seed)))  # Twice, to come after those of DDP and FSDP.
        if not C._autograd._get_current_graph_task_keep_graph():
            queue(hook.remove)  # A loop that keeps its losses must not keep every batch with them.

    hook = loss.register_hook(on_gradient)


def _total_is_finite(tensors: list[torch.Tensor]) -> bool:
    totals = [tensor.sum() for tensor in tensors] if tensors[0].is_cpu else torch._foreach_norm(tensors)
    return math.isfinite(torch.stack(totals).sum().abs())
