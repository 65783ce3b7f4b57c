"""One run that finds the eligible layers, and estimates how much each format would cost each of them.

A layer's rounding error is weighed by the gradient that reaches it from a random probe of the outputs. The squares of
those products add up to an estimate of the outputs' squared errors, each relative to its own size.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ..analysis.checks.facts import MATRIX_OPS, base
from ..diagnose.reruns import Reruns
from ..errors import NoRoom
from ..model.plan import Layer
from ..model.recording import Recording
from ..recorder.eager.calls import call_name
from ..rerun.plan import SitePlan
from ..rerun.sites import in_backward
from ..rerun.upcast import full_float32
from ..runtime.internals.modes import torch_function_off
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.internals.structures import named_tensors
from ..runtime.memory import host
from ..runtime.memory.shelf import Shelf, can_be_shelved
from ..runtime.stats.distance import Later, distance, squares_later
from .layers import Product, called_one_by_one, is_plain_linear, product_in, products_in_pieces
from .metrics import logits_in
from .rounding import rounded_in_pieces

# No gradient reaches a layer that only integers are made from. An argmax changes this often, per error of its input.
_CHOICES_PER_ERROR = 2


def survey(reruns: Reruns, formats: Sequence[str], is_for_kl: bool) -> tuple[list[Layer], bool]:
    """Also says whether the gradients could be used; without them, the estimates are the layers' own errors."""
    linears = [module for module, _ in reruns.program.names.named_modules() if isinstance(module, nn.Linear)]
    plain = {path for module, path in reruns.program.names.named_modules() if is_plain_linear(module)}
    with called_one_by_one(linears):
        plan = _surveyed(reruns, formats, is_for_kl)
    lenders, modules = _lenders(reruns), {path: module for module, path in reruns.program.names.named_modules()}
    has_gradients = any(plan.weighed.values())
    for layer in plan.layers.values():
        layer.is_linear, layer.lends_weight = layer.module in plain, layer.module in lenders
        layer.is_in_encoder = isinstance(modules.get(layer.module.rpartition(".")[0]), nn.TransformerEncoderLayer)
        for name in formats:
            key, count = (layer.module, name), plan.elements[layer.module] or 1
            if not has_gradients:
                squared = plan.own[key]
            elif plan.has_choices and key not in plan.weighed:
                squared = _CHOICES_PER_ERROR**2 * plan.own[key]
            else:
                squared = plan.weighed[key] / plan.size
            layer.sensitivity[name] = math.sqrt(squared) if math.isfinite(squared) else math.inf
            layer.saturated[name], layer.flushed[name] = plan.saturated[key] / count, plan.flushed[key] / count
    return [*plan.layers.values(), *_others(reruns.recording, set(plan.layers))], has_gradients and plan.has_probed


def _lenders(reruns: Reruns) -> set[str]:
    """The layers whose weight is read by a call that is not within any module that holds it."""
    names, holders = reruns.program.names, defaultdict[str, set[str]](set)
    for module, path in names.named_modules():
        for parameter in module.parameters(recurse=False):
            holders[names.of(parameter)[0]].add(path)
    found: set[str] = set()
    for node in reruns.recording.stages["eager"].nodes:
        is_fused = base(node) == "_transformer_encoder_layer_fwd"  # A converted layer is called by itself.
        for value in node.inputs if node.call.phase == "forward" and not is_fused else ():
            if value.role == "parameter" and node.call.module not in holders[value.name]:
                found |= holders[value.name]
    return found


def _surveyed(reruns: Reruns, formats: Sequence[str], is_for_kl: bool) -> _LayerSurvey:
    plan = _LayerSurvey(reruns, formats, is_for_kl)
    program = replace(reruns.program.variant(mode="train", loss_scale=1.0), loss=plan.probe)
    try:
        has_failed = reruns.run("weighing each layer's rounding", plan, program).exception is not None
    except NoRoom:
        if not program.room.computes_on_host:  # More room can still be made.
            raise
        has_failed = True
    if has_failed:
        plan = _LayerSurvey(reruns, formats, is_for_kl)
        reruns.run("measuring each layer's rounding", plan)
    plan.read()
    return plan


class _PendingError(NamedTuple):
    """A part of the error of a layer's result, which waits for its gradient."""

    rows: slice
    columns: slice
    fetch: Callable[[], torch.Tensor]


class _LayerSurvey(SitePlan):
    """Its totals are there after `read`."""

    def __init__(self, reruns: Reruns, formats: Sequence[str], is_for_kl: bool) -> None:
        super().__init__(reruns.locator)
        self._formats, self._is_for_kl = formats, is_for_kl
        self._anchor = torch.zeros((), requires_grad=True)  # Through it, layers get a gradient even if all are frozen.
        self.layers: dict[str, Layer] = {}
        self.elements: dict[str, int] = defaultdict(int)
        self.weighed, self.own, self.saturated, self.flushed = (
            defaultdict[tuple[str, str], float](float) for _ in "1234"
        )
        self.size, self.has_probed, self.has_choices = 1.0, False, False
        self._room, self._masks = reruns.program.room, reruns.masks
        self._unread: list[tuple[dict[tuple[str, str], float], tuple[str, str], Later[float]]] = []

    def read(self) -> None:
        for totals, key, number in self._unread:
            totals[key] += number()

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        if (product := product_in(func, args, kwargs)) is None:
            return result
        module = self.locator.locate(call_name(func)).site.module
        errors = {} if in_backward() else self._measure(module, product)
        if product.x.is_nested:  # Torch makes these only where there is no gradient.
            return result
        # A recomputation must save as many tensors as forward did, so the errors are kept apart from those.
        return _Tap.apply(result, self._anchor, lambda gradient: self._weigh(module, errors, gradient))

    def probe(self, output: Any) -> torch.Tensor:
        """In the place of the loss. It takes its own gradient, so that no weight needs one."""
        generator, outputs = torch.Generator().manual_seed(0), dict(named_tensors(output, "output"))
        if self._is_for_kl:
            outputs = logits_in(outputs)
        self.has_choices = not all(tensor.is_floating_point() for tensor in outputs.values())
        outputs = {name: tensor for name, tensor in outputs.items() if tensor.requires_grad}
        tensors = list(outputs.values())
        seeds, sizes = [], []
        with torch.no_grad():
            for name, tensor in outputs.items():
                signs = (torch.randint(2, tensor.shape, generator=generator, device="cpu") * 2.0 - 1).to(tensor.device)
                if self._is_for_kl:  # The divergence is half the variance of the logits' errors, under their softmax.
                    chances = tensor.float().softmax(-1)
                    signs = chances.sqrt() * signs
                    signs -= chances * signs.sum(-1, keepdim=True)
                    sizes.append(2 * tensor.numel() / tensor.shape[-1])
                else:
                    sizes.append(distance(tensor, tensor, self._masks.edge_of_output(name)).reference)
                seeds.append(signs.to(tensor.dtype))
            # The smallest output keeps its seeds of 1, so that float16 has room for them.
            self.size = min(filter(None, sizes), default=1.0)
            seeds = [seed * math.sqrt(self.size / (size or self.size)) for seed, size in zip(seeds, sizes, strict=True)]
        self.has_probed = bool(tensors)
        if tensors:
            torch.autograd.grad(tensors, self._anchor, seeds, allow_unused=True)
        return torch.zeros(())

    def _measure(self, module: str, product: Product) -> dict[str, list[_PendingError]]:
        dtype, weight = product.dtype, product.weight.detach()
        x = product.rows.detach().to(dtype)
        layer = self.layers.setdefault(module, Layer(module, 0.0, tuple(weight.shape)))
        layer.flops += 2.0 * len(x) * weight.numel()
        self.elements[module] += x.numel() + weight.numel()
        errors: dict[str, list[_PendingError]] = {}
        with torch_function_off(), full_float32():
            for name in self._formats:
                errors[name] = self._error_in(name, module, x, weight)
                self._count_ends(name, module, x, weight)
        return errors

    def _error_in(self, format: str, module: str, x: torch.Tensor, weight: torch.Tensor) -> list[_PendingError]:
        blocks, apart, size = [], [], []
        for rows, columns, product in products_in_pieces(x, weight, format):
            exact = x[rows].float() @ weight[columns].float().T
            error = product.sub_(exact)
            apart.append(squares_later(error))
            size.append(squares_later(exact))
            is_shelved = self._room.stores_on_host and can_be_shelved(error)
            blocks.append(_PendingError(rows, columns, Shelf().put(error).on_device if is_shelved else error.detach))
        self._add(self.own, (module, format), lambda: _total(apart) / max(_total(size), 1e-30))
        return blocks

    def _count_ends(self, format: str, module: str, *operands: torch.Tensor) -> None:
        """Count the elements that are too large for the format, and those that it makes zero."""
        saturated = flushed = operands[0].new_zeros((), dtype=torch.int64)
        for operand in operands:
            for rows, (values, beyond) in rounded_in_pieces(operand, format):
                saturated = saturated + beyond.sum()
                flushed = flushed + operand[rows].count_nonzero() - values.count_nonzero()
        read = host.read_later(saturated, flushed)
        self._add(self.saturated, (module, format), lambda: read()[0])
        self._add(self.flushed, (module, format), lambda: read()[1])

    def _weigh(self, module: str, errors: dict[str, list[_PendingError]], gradient: torch.Tensor) -> None:
        matrix = gradient.reshape(-1, gradient.shape[-1])
        for name, blocks in errors.items():
            for rows, columns, fetch in blocks:
                self._add(self.weighed, (module, name), squares_later(matrix[rows, columns] * fetch()))

    def _add(self, totals: dict[tuple[str, str], float], key: tuple[str, str], number: Later[float]) -> None:
        self._unread.append((totals, key, number))


def _total(readings: list[Later[float]]) -> float:
    return sum(read() for read in readings)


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
