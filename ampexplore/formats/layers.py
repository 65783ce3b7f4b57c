"""Runs the products of chosen layers with rounded operands, in forward and in backward."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..model.accuracy import CallSite
from ..recorder.eager.calls import call_name
from ..rerun.plan import SitePlan, applied_by_line
from ..rerun.sites import Locator
from ..rerun.upcast import full_float32
from ..runtime.internals.modules import has_hooks
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.program.program import Program
from .rounding import rounded_in_pieces


class Product(NamedTuple):
    """`x @ weight.T + bias`."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        device = self.x.device.type
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.x.dtype

    @property
    def rows(self) -> torch.Tensor:
        """The input as one matrix."""
        width = self.weight.shape[1]
        if self.x.is_nested:
            return torch.cat([part.reshape(-1, width) for part in self.x.unbind()])
        return self.x.reshape(-1, width)


def may_be_product(func: Any) -> bool:
    return func in (F.linear, torch.addmm, torch.Tensor.addmm)


def product_in(func: Any, args: Args, kwargs: Kwargs) -> Product | None:
    """If this is a call of `linear` or `addmm` with a module's weight."""
    if func is F.linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        x, weight, bias = given.get("input"), given.get("weight"), given.get("bias")
    elif may_be_product(func) and len(args) == 3 and not kwargs:
        bias, x, weight = args
    else:
        return None
    if type(weight) is not nn.Parameter or weight.dim() != 2 or not weight.is_floating_point() or weight.itemsize == 1:
        return None
    if type(x) not in (torch.Tensor, nn.Parameter) or x is None or x.layout is not torch.strided:
        return None
    return Product(x, weight if func is F.linear else weight.T, bias)


def emulated(product: Product, format: str) -> torch.Tensor:
    """As in torchao, the input is in the layer's dtype before it is rounded, and the weight is rounded as it is."""
    if product.x.is_nested:
        lengths = [math.prod(part.shape[:-1]) for part in product.x.unbind()]
        rows = emulated(product._replace(x=product.rows), format).split(lengths)
        parts = [own.view(*part.shape[:-1], -1) for own, part in zip(rows, product.x.unbind(), strict=True)]
        return torch.nested.as_nested_tensor(parts)
    dtype = product.dtype
    with full_float32():
        result = _RoundedProduct.apply(product.x.to(dtype), product.weight, format)
        return result if product.bias is None else result + product.bias.to(dtype)


class _RoundedProduct(torch.autograd.Function):
    """No mode sees the products of backward, so they are made here. Each rounds along the dimension that it sums."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, format: str) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.format = format
        result = x.new_empty(*x.shape[:-1], len(weight))
        _multiply(result.view(-1, len(weight)), x.reshape(-1, x.shape[-1]), weight, format)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        (x, weight), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.shape[-1])
        of_x = of_weight = None
        with full_float32():
            if ctx.needs_input_grad[0]:
                of_x = x.new_empty(x.shape)
                _multiply(of_x.view(-1, x.shape[-1]), rows, weight.T, ctx.format, is_gradient=True)
            if ctx.needs_input_grad[1]:
                of_weight = x.new_empty(weight.shape)
                _multiply(of_weight, rows.T, x.reshape(-1, x.shape[-1]).T, ctx.format, is_gradient=True)
                of_weight = of_weight.to(weight.dtype)
        return of_x, of_weight, None


def _multiply(
    out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, format: str, is_gradient: bool = False
) -> None:
    """Write `left @ right.T` of the rounded operands, summed in float32."""
    for rows, columns, product in products_in_pieces(left, right, format, is_gradient):
        out[rows, columns] = product


def products_in_pieces(
    left: torch.Tensor, right: torch.Tensor, format: str, is_gradient: bool = False
) -> Iterator[tuple[slice, slice, torch.Tensor]]:
    """The blocks of `left @ right.T`, with their rows and columns. The smaller operand is rounded only once."""
    if left.numel() > right.numel():
        whole = torch.cat([piece.values for _, piece in rounded_in_pieces(right, format)])
        for rows, piece in rounded_in_pieces(left, format, is_gradient):
            yield rows, slice(None), piece.values @ whole.T
    else:
        whole = torch.cat([piece.values for _, piece in rounded_in_pieces(left, format, is_gradient)])
        for columns, piece in rounded_in_pieces(right, format):
            yield slice(None), columns, whole @ piece.values.T


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a conversion, which gives it another forward or puts another module in its place, loses nothing."""
    if type(module) is not nn.Linear or has_hooks(module) or "forward" in vars(module):
        return False
    return {name for name, _ in (*module.named_parameters(), *module.named_buffers())} <= {"weight", "bias"}


@contextmanager
def called_one_by_one(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Keep these layers out of fused kernels, as their conversion to another format would.

    In eval mode, torch's transformer layers give all their weights to one kernel, unless a part of them has a hook.
    """
    with ExitStack() as stack:
        for layer in layers:
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.callback(layer.register_forward_pre_hook(lambda *_: None).remove)
        yield


class FormatPlan(SitePlan):
    """`formats` is by the path of the module that makes the call. `reached` has those whose product was rounded."""

    def __init__(self, program: Program, formats: Mapping[str, str]) -> None:
        super().__init__(Locator(program))
        self._formats = formats
        self.layers = [module for module, path in program.names.named_modules() if path in formats]
        self.reached: set[str] = set()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """To the user's own runs."""
        with called_one_by_one(self.layers), applied_by_line(self):
            yield

    def site_of(self, func: Any) -> CallSite | None:
        if not may_be_product(func):
            return None
        site = self.locator.locate(call_name(func)).site
        if site.module not in self._formats:
            return None
        self.sites.setdefault(site, partial(self._in_format, site.module))
        return site

    def _in_format(self, module: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        product = product_in(func, args, kwargs)
        if product is None:
            return func(*args, **kwargs)
        self.reached.add(module)
        return emulated(product, self._formats[module])
