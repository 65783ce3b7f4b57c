"""Tells whether a program's weights and inputs are still those that were captured."""

from __future__ import annotations

from typing import Any

import torch

from ..internals.dispatcher import unobserved
from ..internals.storage import is_dense
from .names import Names

_SAMPLE = 32


class Fingerprint:
    """`form` is what decides the graphs, as opposed to the values in them."""

    def __init__(self, names: Names) -> None:
        roots = dict.fromkeys(names.modules())
        self._training = [part.training for root in roots for part in root.modules()]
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
        parts = zip(self._names, self.form[1], now.form[1], self._contents, now._contents, strict=True)
        for name, form, form_now, (version, sample), (version_now, sample_now) in parts:
            if form != form_now or version != version_now or not _same(sample, sample_now):
                return f"{name} has changed"
        return None


def _contents(tensor: torch.Tensor) -> tuple[int | None, torch.Tensor | None]:
    """Writes through `.data` and fused optimizers leave the version as it was, so a sample is kept too."""
    version = None if tensor.is_inference() else tensor._version
    if not is_dense(tensor) or tensor.is_meta or tensor.is_quantized or not (count := tensor.numel()):
        return version, None
    return version, tensor.reshape(-1)[:: count // _SAMPLE | 1].clone()


def _same(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    with unobserved():
        return a.device == b.device and torch.equal(a.view(torch.uint8), b.view(torch.uint8))
