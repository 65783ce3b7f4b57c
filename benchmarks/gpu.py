"""What a capture costs on a GPU. It needs nothing but torch."""

from __future__ import annotations

import torch
from torch import nn

import ampexplore as ax

from .timing import in_turns


def gpu_overhead(device: str = "cuda", width: int = 768, tokens: int = 1024) -> str:
    if not torch.get_device_module(device).is_available():
        return "not measured: there is no GPU"
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True) for _ in range(12)]
    model, x = nn.Sequential(*layers).to(device), torch.randn(8, tokens, width, device=device)

    def plain() -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = model(x).mean()
        loss.backward()
        model.zero_grad()

    def capture() -> ax.Capture:
        return ax.capture(model, x, dtype="bf16", loss=torch.mean)

    ops = len(capture()._recording.stages["eager"].nodes)
    seconds = in_turns(5, plain=plain, ours=capture)
    base, ours = seconds["plain"], seconds["ours"]
    return (
        f"12 transformer layers on {device}, {ops:,} ops, against the plain step ({base * 1e3:.0f} ms): "
        f"{ours / base:.2f} times, {(ours - base) / ops * 1e6:.0f} us an op"
    )


BENCHMARKS = {"gpu_overhead": gpu_overhead}
