"""Runs inductor's graph passes, and stops before it generates code, so that no compiler is needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

NOTE = (
    "This is the graph after inductor's passes, before it fuses ops. Inside a fused kernel, half-precision "
    "intermediates stay in float32 and casts between them do not round, unless "
    "torch._inductor.config.emulate_precision_casts is set."
)
# Padding times kernels on the device and keeps the results on disk.
_NO_CACHES_OR_WORKERS = {
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "shape_padding": False,
    "compile_threads": 1,
}


def lower(module: fx.GraphModule, inputs: list[Any], keep: Callable[[fx.GraphModule, bool], Any]) -> Any:
    """`keep` gets each finished graph, with whether it is the backward one, and returns what runs it."""
    from torch._inductor import compile_fx, config
    from torch._inductor.virtualized import V

    def run_passes(graph: fx.GraphModule, examples: Any, **options: Any) -> Any:
        compile_fx.view_to_reshape(graph)
        with torch.no_grad():
            fake_mode = compile_fx.fake_tensor_prop(graph, examples)
        with V.set_fake_mode(fake_mode), compile_fx.get_cuda_device_context(graph):
            compile_fx._recursive_post_grad_passes(graph, is_inference=options.get("is_inference", False))
        return keep(graph, options.get("is_backward", False))

    with config.patch(_NO_CACHES_OR_WORKERS):
        return compile_fx.compile_fx(module, inputs, inner_compile=run_passes)
