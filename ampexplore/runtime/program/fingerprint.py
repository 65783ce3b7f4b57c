"""Tells whether a program's model, weights and inputs are still those that were captured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from inspect import getattr_static
from typing import Any

import torch

from ..internals.dispatcher import unobserved
from ..internals.storage import is_dense
from ..internals.tensors import version_if_counted
from .names import MODULE_PLUMBING, Names

_SAMPLE = 32


class Fingerprint:
    """`form` is what decides the graphs, as opposed to the values in them."""

    def __init__(self, names: Names) -> None:
        roots = dict.fromkeys(names.modules())
        parts = [pair for root in roots for pair in root.named_modules()]
        self._training = [part.training for _, part in parts]
        self._code = [method for path, part in parts for method in _methods(path, part)]
        named = [pair for root in roots for pair in (*root.named_parameters(), *root.named_buffers())]
        named = [(n, t) for n, t in (*named, *names.tensors()) if not (torch.nn.parameter.is_lazy(t) or t.is_nested)]
        self._names = [name for name, _ in named]
        with unobserved():
            self.form: list[Any] = [self._training, [(t.dtype, t.shape, t.requires_grad) for _, t in named]]
            self._contents = [_contents(tensor) for _, tensor in named]

    def difference(self, now: Fingerprint) -> str | None:
        """What has changed, as the start of a sentence."""
        if self._training != now._training or self._names != now._names:
            return "The model's parts or its train/eval state have changed"
        if self._code != now._code:
            name, _ = next(m for m in (*now._code, *self._code) if m not in self._code or m not in now._code)
            return f"The model has changed, in {name},"
        samples = []
        parts = zip(self._names, self.form[1], now.form[1], self._contents, now._contents, strict=True)
        for name, form, form_now, (version, sample), (version_now, sample_now) in parts:
            if form != form_now or version != version_now or _device_of(sample) != _device_of(sample_now):
                return f"{name} has changed"
            if sample is not None and sample_now is not None:
                samples.append((name, sample, sample_now))
        changed = _first_unequal(samples)
        return f"{changed} has changed" if changed else None


def _methods(path: str, module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """A module's `forward`, and each method that was replaced on the instance, as a pasted repair does."""
    kind = type(module)
    if not kind.__module__.startswith("torch."):  # We patch torch's own classes while the code runs.
        yield f"{kind.__name__}.forward", vars(kind).get("forward")
    for name in sorted(vars(module).keys() - MODULE_PLUMBING):
        method = vars(module)[name]
        if (
            callable(method)
            and callable(own := getattr_static(kind, name, None))
            and getattr(method, "__func__", 0) != own
        ):
            yield f"{path}.{name}".lstrip("."), method


def _contents(tensor: torch.Tensor) -> tuple[int | None, torch.Tensor | None]:
    """Writes through `.data` and fused optimizers leave the version as it was, so a sample is kept too."""
    version = version_if_counted(tensor)
    if not is_dense(tensor) or tensor.is_meta or tensor.is_quantized or not (count := tensor.numel()):
        return version, None
    return version, tensor.reshape(-1)[:: count // _SAMPLE | 1].clone()


def _device_of(sample: torch.Tensor | None) -> torch.device | None:
    return None if sample is None else sample.device


def _first_unequal(samples: list[tuple[str, torch.Tensor, torch.Tensor]]) -> str | None:
    """The name of a pair whose bytes differ. It waits for each device once."""
    by_device = defaultdict(list)
    for name, before, now in samples:
        by_device[before.device].append((name, before, now))
    with unobserved():
        for group in by_device.values():
            names, *sides = zip(*group, strict=True)
            before, now = (torch.cat([sample.view(torch.uint8) for sample in side]) for side in sides)
            unequal = (before != now).cpu()
            if unequal.any():
                pieces = unequal.split([sample.nbytes for sample in sides[0]])
                return next(name for name, piece in zip(names, pieces, strict=True) if piece.any())
    return None
