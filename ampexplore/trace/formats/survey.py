"""One run that finds the eligible layers, and estimates how much each format would cost each of them.

A layer's rounding error is weighed by the gradient that reaches it from a random probe of the outputs. The squares of
those products add up to an estimate of the outputs' squared error.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...analysis.checks.facts import MATRIX_OPS, base
from ...model.plan import Layer
from ...model.recording import Recording
from ..eager.calls import call_name
from ..internals.compat import C
from ..internals.ops import Args, Kwargs
from ..internals.structures import named_tensors
from ..precision.comparison import Comparison
from ..replay.plan import Plan
from ..replay.sites import in_backward
from ..replay.upcast import full_float32
from ..stats.masks import MASK_IN_FLOAT32
from .layers import Product, product_in
from .metrics import logits_in
from .rounding import rounded


def survey(runs: Comparison, formats: Sequence[str], is_for_kl: bool) -> tuple[list[Layer], bool]:
    """Also says whether the gradients could be used; without them, the estimates are the layers' own errors."""
    plan = _Survey(runs, formats, is_for_kl)
    program = replace(runs.program.variant(mode="train", loss_scale=1.0), loss=plan.probe)
    run = runs.run("weighing each layer's rounding", plan, program)
    if run.exception:
        plan = _Survey(runs, formats, is_for_kl)
        runs.run("measuring each layer's rounding", plan)
    has_gradients = any(plan.weighed.values())
    for layer in plan.layers.values():
        for name in formats:
            key, count = (layer.module, name), plan.elements[layer.module] or 1
            squared = plan.weighed[key] / plan.size if has_gradients else plan.own[key]
            layer.sensitivity[name] = math.sqrt(squared) if math.isfinite(squared) else math.inf
            layer.saturated[name], layer.flushed[name] = plan.saturated[key] / count, plan.flushed[key] / count
    return [*plan.layers.values(), *_others(runs.recording, set(plan.layers))], has_gradients and plan.has_probed


class _Survey(Plan):
    def __init__(self, runs: Comparison, formats: Sequence[str], is_for_kl: bool) -> None:
        super().__init__(runs.locator)
        self._formats, self._is_for_kl = formats, is_for_kl
        self._modules = {path: module for module, path in runs.program.names.named_modules()}
        self._anchor = torch.zeros((), requires_grad=True)  # Through it, layers get a gradient even if all are frozen.
        self.layers: dict[str, Layer] = {}
        self.elements: dict[str, int] = defaultdict(int)
        self.weighed, self.own, self.saturated, self.flushed = (
            defaultdict[tuple[str, str], float](float) for _ in "1234"
        )
        self.size, self.has_probed = 1.0, False

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        if (product := product_in(func, args, kwargs)) is None:
            return result
        module = self.locator.locate(call_name(func)).site.module
        errors = {} if in_backward() else self._measure(module, product)
        # A recomputation must save as many tensors as forward did, so the errors are kept apart from those.
        return _Tap.apply(result, self._anchor, lambda gradient: self._weigh(module, errors, gradient))

    def probe(self, output: Any) -> torch.Tensor:
        """In the place of the loss. It takes its own gradient, so that no weight needs one."""
        generator, outputs = torch.Generator().manual_seed(0), dict(named_tensors(output))
        tensors = [logits_in(outputs)] if self._is_for_kl else list(outputs.values())
        tensors = [tensor for tensor in tensors if tensor.requires_grad]
        seeds, self.size = [], 0.0
        with torch.no_grad():
            for tensor in tensors:
                signs = (torch.randint(2, tensor.shape, generator=generator, device="cpu") * 2.0 - 1).to(tensor.device)
                if self._is_for_kl:  # The divergence is half the variance of the logits' errors, under their softmax.
                    chances = tensor.float().softmax(-1)
                    signs = chances.sqrt() * signs
                    signs -= chances * signs.sum(-1, keepdim=True)
                    self.size += 2 * tensor.numel() / tensor.shape[-1]
                else:
                    self.size += float(tensor.double().where(tensor.abs() < MASK_IN_FLOAT32, 0).square().sum())
                seeds.append(signs.to(tensor.dtype))
        self.size, self.has_probed = self.size or 1.0, bool(tensors)
        if tensors:
            torch.autograd.grad(tensors, self._anchor, seeds, allow_unused=True)
        return torch.zeros(())

    def _measure(self, module: str, product: Product) -> dict[str, torch.Tensor]:
        dtype, weight = product.dtype, product.weight.detach()
        x = product.x.detach().to(dtype).reshape(-1, weight.shape[1])
        is_linear = isinstance(self._modules.get(module), nn.Linear)
        layer = self.layers.setdefault(module, Layer(module, 0.0, tuple(weight.shape), is_linear))
        layer.flops += 2.0 * len(x) * weight.numel()
        self.elements[module] += x.numel() + weight.numel()
        errors = {}
        with C.DisableTorchFunction(), full_float32():
            exact = x.float() @ weight.float().T
            for name in self._formats:
                both = [rounded(operand, name) for operand in (x, weight)]
                errors[name] = both[0].values @ both[1].values.T - exact
                self.own[module, name] += float(errors[name].square().sum() / exact.square().sum().clamp(min=1e-30))
                for operand, (values, beyond) in zip((x, weight), both, strict=True):
                    self.saturated[module, name] += int(beyond.sum())
                    self.flushed[module, name] += int(operand.count_nonzero() - values.count_nonzero())
        return errors

    def _weigh(self, module: str, errors: dict[str, torch.Tensor], gradient: torch.Tensor) -> None:
        for name, error in errors.items():
            self.weighed[module, name] += float((gradient.reshape(error.shape) * error).double().square().sum())


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, anchor: torch.Tensor, on_gradient: Any) -> torch.Tensor:
        ctx.on_gradient = on_gradient
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.on_gradient(gradient)
        return gradient, None, None


def _others(recording: Recording, eligible: set[str]) -> list[Layer]:
    """The modules that multiply by a weight in another way."""
    found: dict[str, Layer] = {}
    for node in recording.stages["eager"].nodes:
        is_product = base(node) in MATRIX_OPS or base(node) == "convolution"
        if node.call.phase == "forward" and is_product and node.call.module not in eligible:
            weight = next(
                (v for v in map(recording.origin, node.inputs) if v.role == "parameter" and len(v.shape) > 1), None
            )
            if weight:
                reason = f"it uses its weight through {node.call.name}, and not as a plain weight of linear or addmm"
                reason = "it is a convolution" if base(node) == "convolution" else reason
                found.setdefault(node.call.module, Layer(node.call.module, reason=reason))
    return list(found.values())
