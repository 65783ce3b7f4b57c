"""A model far too big to load, captured with `fake=True`."""

from __future__ import annotations

import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import ampexplore as ax

from .memory import peak_bytes


def llama_70b(layers: int = 80) -> LlamaForCausalLM:
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config)


def capture_llama_70b(layers: int = 80) -> ax.Capture:
    """One training step of 2,048 tokens."""
    ids = torch.zeros(1, 2048, dtype=torch.long, device="meta")
    return ax.capture(llama_70b(layers), ids, {"labels": ids}, dtype="bf16", rules="cuda", fake=True)


def report_on_llama_70b(path: Path) -> None:
    run = capture_llama_70b()
    if run.exception:
        raise run.exception
    run.to_html(path)


def fake_70b() -> str:
    with tempfile.TemporaryDirectory() as folder:
        peak = peak_bytes(report_on_llama_70b, page := Path(folder, "llama.html"))
        return (
            f"Llama 70B, 2,048 tokens: {peak / 1e9:.2f} GB at the peak, a report of {page.stat().st_size / 1e6:.1f} MB"
        )


BENCHMARKS = {"fake_70b": fake_70b}
