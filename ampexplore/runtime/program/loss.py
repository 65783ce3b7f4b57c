"""Chooses where backward starts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..internals.structures import all_tensors, named_tensors


@dataclass(slots=True)
class Start:
    """The tensors to differentiate and their gradients; None stands for 1."""

    roots: list[torch.Tensor] = field(default_factory=list)
    seeds: list[torch.Tensor | None] = field(default_factory=list)
    made_up: bool = False


def start_from_loss(loss: Any, scale: float) -> Start:
    if not _is_scalar(loss):
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise ValueError(f"loss= must return a floating-point tensor with one element, but returned {got}.")
    if not loss.requires_grad:
        return Start()
    seed = None if scale == 1 else torch.full_like(loss, scale, dtype=torch.float64, device="cpu").to(loss)
    return Start([loss], [seed])


def start_from_output(output: Any, scale: float) -> Start:
    """A scalar output, else its `loss` entry, else a mean under fixed pseudo-random weights."""
    entry = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    for candidate in (output, entry):
        if _is_scalar(candidate):
            return start_from_loss(candidate, scale)
    roots = _needing_grad(named_tensors(output)) or _needing_grad(all_tensors(output))
    generator = torch.Generator().manual_seed(0)
    return Start(roots, [_weights(root, scale, generator) for root in roots], made_up=bool(roots))


def needs_grad(output: Any) -> bool:
    return bool(_needing_grad(all_tensors(output)))


def _is_scalar(thing: Any) -> bool:
    return isinstance(thing, torch.Tensor) and thing.is_floating_point() and thing.numel() == 1


def _needing_grad(named: Any) -> list[torch.Tensor]:
    return list({id(tensor): tensor for _, tensor in named if tensor.requires_grad}.values())


def _weights(root: torch.Tensor, scale: float, generator: torch.Generator) -> torch.Tensor:
    """The gradient of `scale * (root * w).mean()`. A plain sum would have none after a softmax."""
    if root.is_nested:
        return torch.ones_like(root)
    drawn = torch.randn(root.shape, generator=generator, dtype=torch.float32, device="cpu")
    weights = (drawn * (scale / max(root.numel(), 1))).to(root.device, root.dtype)
    return weights if root.layout is torch.strided else weights.to_sparse(layout=root.layout)
