"""What a run that computes on the host must still leave to the device: its random draws, and custom kernels."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from ..model.accuracy import CallSite
from ..model.graph import Node
from ..model.recording import Recording
from ..recorder.eager.calls import call_name
from ..runtime.internals.dispatcher import find_op, unobserved
from ..runtime.internals.hook_points import hook
from ..runtime.internals.modes import torch_function_off
from .converted_call import CallPlace
from .rng import is_random
from .sites import ATTENTION, Locator


def kernels_in(recording: Recording) -> set[str]:
    """The names of the Functions and ops whose work no mode can see."""
    return {node.call.name for node in recording.stages["eager"].nodes if node.kind == "opaque"}


def forward_kernels_in(recording: Recording) -> set[str]:
    """The names of the kernels that compute something in forward."""
    return {node.call.name for node in recording.stages["eager"].nodes if _is_forward_kernel(node)}


def _draws_in(recording: Recording) -> list[Node]:
    """The ops that drew random numbers. Attention is tagged as random with no dropout too."""
    nodes = recording.stages["eager"].nodes
    names = {node.op for node in nodes if node.op.startswith("aten.") and "attention" not in node.op}
    random = {name for name in names if is_random(_overload(name))}
    return [node for node in nodes if node.op in random]


class OnDevice:
    """Tells which calls must stay on a device, and where they ran."""

    def __init__(self, recording: Recording, locator: Locator) -> None:
        self._locator = locator
        kernels = [node for node in recording.stages["eager"].nodes if node.kind == "opaque"]
        self._kernels = {node.call.name: _place_of(node) for node in kernels if node.device not in (None, "cpu")}
        self._draws: dict[str, dict[CallSite, CallPlace]] = {}
        for node in _draws_in(recording):
            site = CallSite.of(node.call)
            self._draws.setdefault(site.call, {})[site] = _place_of(node)

    def hook(self, stack: ExitStack) -> None:
        """A checkpoint sets back only the generators of the devices that its inputs are on, so it is shown these."""
        places = [*self._kernels.values(), *(place for sites in self._draws.values() for place in sites.values())]
        with unobserved():
            samples = [
                torch.empty(0, dtype=torch.uint8, device=device) for device in {place.device for place in places}
            ]

        def with_samples(stock: Any, /, *args: Any) -> Any:
            with torch_function_off():
                return stock(*args, *samples)

        for name in ("_infer_device_type", "get_device_states"):
            hook(stack, f"torch.utils.checkpoint.{name}")(with_samples)

    def place_for(self, func: Any) -> CallPlace | None:
        """The device, and the dtype of the result."""
        name = call_name(func)
        if name in self._kernels:
            return self._kernels[name]
        sites = self._draws.get(name) or (self._draws.get("dropout") if name == ATTENTION else None)
        if not sites:
            return None
        # A checkpoint recomputes a call from other frames, so its line may be unknown.
        here = self._locator.locate(name).site
        nearest = max(sites, key=lambda site: (site.module == here.module, site[2:] == here[2:]))
        return None if sites[nearest].device.type == "cpu" else sites[nearest]


def _is_forward_kernel(node: Node) -> bool:
    """A Function that only wraps a tensor in a subclass, or unwraps one, is opaque too. Those have no range."""
    if node.kind != "opaque" or node.op.endswith(".backward"):
        return False
    return all(value.nonfinite is not None for value in (*node.inputs, *node.outputs) if value.numel)


def _place_of(node: Node) -> CallPlace:
    dtype = node.outputs[0].dtype if node.outputs else "float32"
    return CallPlace(torch.device(node.device or "cpu"), getattr(torch, dtype, torch.float32))


def _overload(name: str) -> Any:
    return find_op(name.replace(".", "::", 1))
