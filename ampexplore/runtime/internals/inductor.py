"""Runs inductor, or only its graph passes, and leaves its caches as they were."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx

# Padding times kernels on the device and keeps the results on disk.
_NO_CACHES_OR_WORKERS = {
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "shape_padding": False,
    "compile_threads": 1,
}


def lower(module: fx.GraphModule, inputs: list[Any], keep: Callable[[fx.GraphModule, bool], Any]) -> Any:
    """Run the graph passes, and stop before any code is generated, so that no compiler is needed.

    `keep` gets each finished graph, with whether it is the backward one, and returns what runs it.
    """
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


@contextmanager
def inductor_apart(settings: Mapping[str, Any]) -> Iterator[None]:
    """Generated code goes to a folder of our own, beside inductor's default one."""
    from torch._inductor import config
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    folder = f"{default_cache_dir()}_ampexplore"
    os.makedirs(folder, mode=0o700, exist_ok=True)
    folders = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": os.path.join(folder, "triton")}
    with (
        mock.patch.dict(os.environ, folders),
        config.patch(fx_graph_cache=False, fx_graph_remote_cache=False, compile_threads=1, **settings),
    ):
        yield
