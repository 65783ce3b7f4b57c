"""What `ax.compare` costs: in plain forwards for two eager sides, and in compilations for a backend's fault."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import ampexplore as ax

from .memory import peak_bytes
from .overhead import gpt2
from .timing import in_turns

_TOKENS = 256


def _work() -> tuple[Callable[[], object], Callable[[], object]]:
    """Float32 on both sides, since many CPUs emulate half precision, and the ratio would be that of their kernels."""
    model, ids = gpt2(_TOKENS)
    model.eval()

    def with_attention(kind: str) -> Callable[[torch.Tensor], torch.Tensor]:
        def logits(ids: torch.Tensor) -> torch.Tensor:
            model.config._attn_implementation = kind
            return model(ids, use_cache=False).logits

        return logits

    def plain() -> None:
        with torch.no_grad():
            with_attention("sdpa")(ids)

    def compare() -> None:
        sides = (ax.capture(with_attention(kind), ids, mode="no_grad", autocast=False) for kind in ("sdpa", "eager"))
        assert ax.compare(*sides).verdict == "rounding"

    return plain, compare


def _once(which: int) -> None:
    _work()[which]()


def comparison() -> str:
    plain, compare = _work()
    times = in_turns(3, plain=plain, compare=compare)
    memory = peak_bytes(_once, 1) / peak_bytes(_once, 0)
    return (
        f"GPT-2 124M on {_TOKENS} tokens, SDPA against eager attention, with both captures: "
        f"{times['compare'] / times['plain']:.1f} float32 forwards (aim 12), {memory:.2f}x their memory (aim 3)"
    )


def _compilations(calls: int) -> int:
    graphs = []

    def backend(graph: torch.fx.GraphModule, _: Any) -> Any:
        graphs.append(graph)
        for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
            node.target = torch.sigmoid
        graph.recompile()
        return graph.forward

    def chain(x: torch.Tensor) -> torch.Tensor:
        for index in range(calls):
            x = torch.tanh(x) if index == calls // 3 else x.roll(1)
        return x

    x = torch.randn(64)
    found = ax.compare(*(ax.capture(fn, x, mode="no_grad") for fn in (chain, torch.compile(chain, backend=backend))))
    assert found.places[0].call == "tanh"
    return len(graphs)


def bisection() -> str:
    return ", ".join(f"{_compilations(calls)} compilations for {calls} calls" for calls in (8, 64, 512))


def many_outputs() -> str:
    def comparing(count: int) -> Callable[[], object]:
        run = ax.capture(lambda x: [x * factor for factor in range(count)], torch.randn(4, 16), mode="no_grad")
        return lambda: ax.compare(run, run)

    times = in_turns(3, few=comparing(150), many=comparing(600))
    return f"600 outputs take {times['many'] / times['few']:.1f} times as long as 150 (aim 4)"


BENCHMARKS = {"comparison": comparison, "many_outputs": many_outputs, "bisection": bisection}
