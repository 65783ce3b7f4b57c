"""A model far too big to load, captured with `fake=True`."""

from __future__ import annotations

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import ampexplore as ax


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


def _measure() -> str:
    start = time.process_time()
    run = capture_llama_70b()
    seconds = time.process_time() - start
    if run.exception:
        raise run.exception
    with tempfile.TemporaryDirectory() as folder:
        page = run.to_html(Path(folder, "llama.html")).stat().st_size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (
        f"Llama 70B, 2,048 tokens, {len(run.table()):,} ops in {seconds:.0f} s: "
        f"the process peaks at {peak / 1e9:.2f} GB, with a report of {page / 1e6:.1f} MB"
    )


def fake_70b() -> str:
    """Peak memory is the process's, so this takes a process of its own."""
    command = [sys.executable, "-m", __name__]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


BENCHMARKS = {"fake_70b": fake_70b}

if __name__ == "__main__":
    print(_measure())
