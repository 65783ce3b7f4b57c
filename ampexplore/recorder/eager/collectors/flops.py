"""Counts each op's FLOPs once the run is over, from the shapes of its arguments."""

from __future__ import annotations

import re
from typing import Any

import torch

from ....model.dtypes import is_float
from ....model.graph import Node, Stage, short_op
from ....model.op_names import FUSED_LAYERS, MATRIX_KERNELS
from ....runtime.internals.dispatcher import unobserved
from ..flop_formulas import Formula, formula_for
from .base import Collector

# These run matrix products inside. Unless a formula is found, their FLOPs are unknown.
_WITH_PRODUCTS = MATRIX_KERNELS | {*FUSED_LAYERS, "_trilinear", "_euclidean_dist", "ormqr", "triangular_solve"}
_FAMILIES_WITH_PRODUCTS = re.compile(r"mm(_|$)|matmul|conv(?!ert)|attention|cholesky|linalg_(?!vector|cross|check)")


class FlopCollector(Collector):
    def finish(self, stage: Stage) -> None:
        known: dict[Any, int | None] = {}
        with self.recorder.optional("Counting FLOPs"), unobserved():
            formulas = {op: formula_for(op) for op in {node.op for node in stage.nodes}}
            products = {op for op, formula in formulas.items() if formula or _has_products(short_op(op))}
            for node in stage.nodes:
                # The ops within a group are counted themselves.
                if node.kind == "group" or node.error or not (node.op in products or node.kind == "opaque"):
                    continue
                if node.kind != "opaque" and not any(is_float(value.dtype) for value in node.inputs):
                    continue  # A product of integers has no floating-point operations.
                shapes = [value.shape for value in (*node.inputs, *node.outputs)]
                key = node.op, *shapes, repr(self.recorder.arguments.outline_of(node))
                if key not in known:
                    known[key] = self._count(node, formulas[node.op])
                node.flops = known[key]
            stage.has_flops = True

    def _count(self, node: Node, formula: Formula | None) -> int | None:
        invocation = self.recorder.arguments.of(node)
        if formula is None or invocation is None or any(value.numel is None for value in node.outputs):
            return None
        args, kwargs = invocation.arguments(lambda spec: _hollow(spec.shape, spec.dtype))
        results: Any = [_hollow(value.shape, getattr(torch, value.dtype)) for value in node.outputs]
        try:
            return int(formula(*args, **kwargs, out_val=results[0] if len(results) == 1 else results))
        except Exception:  # A formula may be the user's, or need the values of a tensor.
            return None


def _has_products(name: str) -> bool:
    is_aten = "." not in name
    return name in _WITH_PRODUCTS or (is_aten and bool(_FAMILIES_WITH_PRODUCTS.search(name)))


def _hollow(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
