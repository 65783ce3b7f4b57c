"""What each tool costs on a GPU, against the plain bfloat16 training step. On a CPU the models are tiny."""

from __future__ import annotations

import functools
import gc
import statistics
import time
from collections.abc import Callable

import torch

import ampexplore as ax

MODELS = ("llama_1b", "gpt2_124m")
ONE_RUN, RERUNS = ("capture", "watch"), ("diagnose", "accuracy")


@functools.lru_cache(maxsize=1)
def build(name: str, device: str, small: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    import transformers as tf

    if name == "gpt2_124m":
        config = tf.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=64) if small else tf.GPT2Config()
        shape = (8, 1024)
    else:
        keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
        sizes = (2, 32, 64, 4, 2, 64) if small else (22, 2048, 5632, 32, 4, 32000)
        config, shape = tf.LlamaConfig(**dict(zip(keys.split(), sizes, strict=True))), (4, 2048)
    torch.manual_seed(0)
    with torch.device(device):
        model = tf.AutoModelForCausalLM.from_config(config).train()
        return model, torch.randint(config.vocab_size, (2, 16) if small else shape)


def _once(work: Callable[[], object], device: str) -> tuple[float, int | None]:
    """Seconds, and the peak of allocated bytes, weights included. Torch counts these only on a GPU."""
    gc.collect()
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() if device == "cuda" else None


def _typical(work: Callable[[], object], device: str, rounds: int) -> tuple[float, int | None]:
    work()  # The first run loads kernels, and fills the allocator's pools.
    seconds, peaks = zip(*(_once(work, device) for _ in range(rounds)), strict=True)
    return statistics.median(seconds), peaks[0] and max(peaks)


def cost(name: str, tool: str, device: str = "cuda") -> dict[str, float | None]:
    """`diagnose` and `accuracy` are timed once, on a capture that is already made."""
    small = device == "cpu"
    model, ids = build(name, device, small)
    rounds = 1 if small else 5

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    def step(fn: Callable[[torch.Tensor], torch.Tensor] = loss_of) -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = fn(ids)
        loss.backward()
        model.zero_grad()

    def capture() -> ax.Capture:
        run = ax.capture(loss_of, ids, dtype="bfloat16")
        if run.exception:  # A step that ends early, as for lack of memory, would look cheap.
            raise run.exception
        return run

    plain_seconds, plain_bytes = _typical(step, device, rounds)
    if tool in RERUNS:
        seconds, peak = _once(getattr(capture(), tool), device)
    else:
        work = capture if tool == "capture" else functools.partial(step, ax.watch(loss_of))
        seconds, peak = _typical(work, device, rounds)
    return {
        "plain_seconds": round(plain_seconds, 4),
        "seconds": round(seconds, 4),
        "time_ratio": round(seconds / plain_seconds, 3),
        "plain_bytes": plain_bytes,
        "bytes": peak,
        "memory_ratio": round(peak / plain_bytes, 3) if peak and plain_bytes else None,
    }


def gpu_overhead() -> str:
    if not torch.cuda.is_available():
        return "not measured: there is no GPU"
    costs = {name: cost(name, "capture") for name in MODELS}
    return "; ".join(
        f"{name}: {one['time_ratio']:.2f} times the step's time, {one['memory_ratio']:.2f} times its memory"
        for name, one in costs.items()
    )


BENCHMARKS = {"gpu_overhead": gpu_overhead}
