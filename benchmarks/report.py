"""What an eager-only report costs, in captures, for programs whose calls differ in their indices and sizes."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import ampexplore as ax

from .timing import in_turns


def _fill(h: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = torch.zeros(100, *h.shape)
    for i in range(100):
        h = (h @ weight).tanh()
        out[i] = h
    return out.sum()


def _in_captures(capture: Callable[[], ax.Capture]) -> str:
    runs: list[ax.Capture] = []  # Each report is the first of its capture.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.html")
        times = in_turns(5, capture=lambda: runs.append(capture()), report=lambda: runs.pop().to_html(path, "eager"))
    return f"{times['report']:.2f} s, {times['report'] / times['capture']:.1f} captures (aim 3)"


def report_time() -> str:
    torch.manual_seed(0)
    operands = torch.randn(4, 16), torch.randn(16, 16, requires_grad=True)
    config = LlamaConfig(
        vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4
    )
    llama, prompt = LlamaForCausalLM(config).eval(), torch.arange(3, 8)[None]
    tokens = {"min_new_tokens": 40, "max_new_tokens": 40, "do_sample": False}
    loop = _in_captures(lambda: ax.capture(_fill, operands))
    generation = _in_captures(lambda: ax.capture(llama.generate, prompt, tokens, mode="no_grad"))
    return f"a loop of 100 writes: {loop}; 40 tokens from a one-layer Llama: {generation}"


BENCHMARKS = {"report_time": report_time}
