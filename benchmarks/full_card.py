"""What each analysis needs of a device that the step itself nearly fills. It runs on the tests' virtual GPU."""

from __future__ import annotations

import ctypes
import gc
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

import ampexplore as ax
from ampexplore import progress

SPARE = 1.15  # The card's capacity, in peaks of the plain step.
KINDS = ("autocast", "bfloat16", "lora", "serving")
_WIDTHS = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "vocab_size": 256}


def loses_digits(module: torch.nn.Module, args: Any, hidden: torch.Tensor) -> torch.Tensor:
    return (hidden + 32) - 32


@dataclass
class Job:
    """A small Llama on the device: float32 weights under autocast, bfloat16 weights, LoRA on those, or serving."""

    kind: str
    model: torch.nn.Module
    ids: torch.Tensor

    @classmethod
    def of(cls, kind: str, layers: int = 12, is_broken: bool = False) -> Job:
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(**_WIDTHS, num_hidden_layers=layers, use_cache=kind == "serving"))
        if is_broken:
            model.model.layers[1].mlp.register_forward_hook(loses_digits)
        model.to("cuda", torch.float32 if kind == "autocast" else torch.bfloat16)
        if kind == "lora":
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(r=8, lora_alpha=1, init_lora_weights=False))
        return cls(kind, model, torch.randint(256, (4, 64) if kind == "autocast" else (2, 32), device="cuda"))

    def step(self) -> None:
        """In plain torch."""
        region = torch.autocast("cuda", torch.bfloat16, enabled=self.kind == "autocast")
        with torch.set_grad_enabled(self.kind != "serving"), region:
            loss = self.model(self.ids, labels=self.ids).loss
        if loss.requires_grad:
            loss.backward()
            self.model.zero_grad()

    def peak(self) -> int:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated()

    def capture(self) -> ax.Capture:
        mode, autocast = "no_grad" if self.kind == "serving" else "train", self.kind == "autocast"
        return ax.capture(self.model, self.ids, {"labels": self.ids}, dtype="bfloat16", autocast=autocast, mode=mode)

    def recorded(self) -> ax.Capture:
        """As a script's step is."""
        with ax.record(replay=True) as run:
            self.step()
        return run


def _save_sketches(run: ax.Capture) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        return run.save(Path(folder, "run.ampx"), sketches=True).exists()


# Each is given a job with a fault, and says whether it did its work.
ANALYSES: dict[str, Callable[[Job], bool]] = {
    "diagnose": lambda job: job.capture().diagnose().complete,
    "accuracy": lambda job: job.capture().accuracy().attrs["rel_error"] > 0,
    "repair": lambda job: job.capture().repair().ok,
    "compare": lambda job: ax.compare(run := job.capture(), run).verdict == "identical",
    "plan": lambda job: job.capture().plan("fp8", tolerance=5, max_runs=5).ok,
    "sketches": lambda job: _save_sketches(job.capture()),
    "replay": lambda job: job.recorded().diagnose().complete,
}


@contextmanager
def _host_peak() -> Iterator[Callable[[], int]]:
    """Gives a function that tells the most that the process has grown by, less what lay on the virtual GPU then."""
    process, ended = psutil.Process(), threading.Event()

    def in_use() -> int:
        return process.memory_info().rss - torch.cuda.memory_allocated()

    def sample() -> None:
        while not ended.wait(0.002):
            samples.append(in_use())

    ctypes.CDLL(None).malloc_trim(0)
    samples, thread = [in_use()], threading.Thread(target=sample)
    thread.start()
    try:
        yield lambda: max(samples) - samples[0]
    finally:
        ended.set()
        thread.join()


def _measure(kind: str, layers: int) -> dict[str, Any]:
    """In a process that has the virtual GPU."""
    from virtual_gpu import counter

    counter("capacity").value = 0
    job, found = Job.of(kind, layers, is_broken=True), {}
    plain = job.peak()
    counter("capacity").value = int(SPARE * plain)
    for name, analysis in ANALYSES.items():
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        counter("waits").value = 0
        with progress.sent_to(lambda _: None), _host_peak() as host_bytes:
            is_done = analysis(job)
        peaks = torch.cuda.max_memory_allocated() / plain, host_bytes() / plain
        found[name] = [bool(is_done), *peaks, counter("waits").value]
    return found


def full_card() -> str:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import virtual

    if not virtual.available():
        return "skipped, since the virtual GPU needs a CPU build of torch and g++"
    lines = [f"with a capacity of {SPARE} plain steps; peaks in plain steps, and the waits with 6 and with 12 layers"]
    for kind in KINDS:
        command = [sys.executable, "-m", "benchmarks.full_card", kind]
        few, many = json.loads(subprocess.check_output(command, env=virtual.environment()).splitlines()[-1])
        for name, (is_done, device, on_host, waits) in many.items():
            ending = "" if is_done and few[name][0] else ", DID NOT COMPLETE"
            lines.append(
                f"  {kind} {name}: device {device:.2f}, host {on_host:.1f}, waits {few[name][3]} and {waits}{ending}"
            )
    return "\n".join(lines)


BENCHMARKS = {"full_card": full_card}

if __name__ == "__main__":
    print(json.dumps([_measure(sys.argv[1], layers) for layers in (6, 12)]))
