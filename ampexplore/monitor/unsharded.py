"""Lets one rank run an FSDP2 model by itself, on whole weights that all ranks have gathered beforehand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..runtime.internals import ranks
from ..runtime.internals.hook_points import refill_on_close
from ..runtime.internals.modules import forward_hooks, forward_pre_hooks, own_parameters
from ..runtime.internals.structures import map_tensors


class Unsharded:
    """The weights are on the host, in the dtype that FSDP computes in. `check_room` may refuse them by raising."""

    def __init__(self, parts: list[nn.Module], check_room: Callable[[Iterable[torch.Tensor]], None]) -> None:
        self._states = {part: ranks.fsdp2_state(part) for part in parts if ranks.is_fsdp2(part)}
        policies = {
            inner: ranks.fsdp2_policy(state) for part, state in self._states.items() for inner in part.modules()
        }
        self._places = [(p, name, w) for p in parts for name, w in own_parameters(p).items() if w is not None]
        self._places = [place for place in self._places if ranks.is_dtensor(place[2])]
        if not self._places:
            raise ranks.sharded_refusal()
        refusal = None
        try:
            check_room({id(weight): weight for *_, weight in self._places}.values())
        except RuntimeError as error:
            refusal = error
        if ranks.on_any_rank(refusal is not None):
            raise refusal or RuntimeError("another rank has no room for a copy of the weights")
        self._whole: dict[int, tuple[nn.Parameter, torch.device]] = {}
        for part, _, weight in self._places:
            if id(weight) not in self._whole:
                policy = policies.get(part)
                whole = weight.detach().full_tensor().to("cpu", policy.param_dtype if policy else None)
                self._whole[id(weight)] = nn.Parameter(whole, weight.requires_grad), weight.device

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            for whole, device in self._whole.values():
                stack.callback(setattr, whole, "data", whole.data)
                stack.callback(setattr, whole, "grad", None)
                whole.data = whole.data.to(device)
            for part, name, weight in self._places:
                stack.callback(own_parameters(part).__setitem__, name, own_parameters(part)[name])
                own_parameters(part)[name] = self._whole[id(weight)][0]
            for part, state in self._states.items():
                _without_fsdp(stack, part, state)
            yield


def _without_fsdp(stack: ExitStack, module: nn.Module, state: Any) -> None:
    """Its hooks give way to ones that only cast, as its policy says."""
    policy = ranks.fsdp2_policy(state)

    def cast(dtype: torch.dtype | None, thing: Any) -> Any:
        return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, thing, 0) if dtype else thing

    casts = (
        (forward_pre_hooks(module), partial(_before, partial(cast, policy.cast_forward_inputs and policy.param_dtype))),
        (forward_hooks(module), lambda _, __, output: cast(policy.output_dtype, output)),
    )
    for hooks, own in casts:
        refill_on_close(stack, hooks)
        for key, function in hooks.items():
            if getattr(function, "__self__", None) is state:
                hooks[key] = own
    stack.callback(setattr, module, "__class__", type(module))
    module.__class__ = type(module).__bases__[-1]


def _before(cast: Callable[[Any], Any], _: nn.Module, args: Any, kwargs: Any) -> Any:
    return cast((args, kwargs))
