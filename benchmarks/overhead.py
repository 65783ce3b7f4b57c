"""What a capture costs, against the plain step and against torch's own DebugMode."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GPT2Config, GPT2LMHeadModel

import ampexplore as ax

from .memory import peak_bytes
from .timing import in_turns

NARROW = {"n_embd": 64, "n_head": 4, "vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}


def gpt2(tokens: int, device: str = "cpu", **config: int) -> tuple[GPT2LMHeadModel, torch.Tensor]:
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(**config)).to(device), torch.randint(1000, (1, tokens), device=device)


def train_step(model: torch.nn.Module, ids: torch.Tensor, autocast: bool = True) -> None:
    with torch.autocast(ids.device.type, dtype=torch.bfloat16, enabled=autocast):
        loss = model(ids, labels=ids).loss
    loss.backward()
    model.zero_grad()


class BareCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class BareOps(TorchDispatchMode):
    """With `BareCalls`, the least that any recorder of calls, ops and ranges must do. It keeps nothing."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and not func.is_view and result.numel():
                for end in result.aminmax():
                    end.item()
            return result


def bare_step(model: torch.nn.Module, ids: torch.Tensor, autocast: bool = True) -> None:
    with BareCalls(), BareOps():
        train_step(model, ids, autocast)


def per_op(device: str = "cpu") -> str:
    model, ids = gpt2(64, device, **NARROW)

    def capture() -> ax.Capture:
        return ax.capture(model, ids, {"labels": ids}, dtype="bf16")

    def debug_mode() -> None:
        with DebugMode(record_torchfunction=True, record_nn_module=True):
            train_step(model, ids)

    ops = len(capture().table())
    seconds = in_turns(
        21, plain=lambda: train_step(model, ids), ours=capture, debug=debug_mode, bare=lambda: bare_step(model, ids)
    )
    ours, debug, bare = ((seconds[name] - seconds["plain"]) / ops * 1e6 for name in ("ours", "debug", "bare"))
    return (
        f"narrow GPT-2, {ops:,} ops: adds {ours:.0f} us an op, DebugMode {debug:.0f} us: {ours / debug:.2f} times; "
        f"a bare pair of modes with ranges adds {bare:.0f} us"
    )


def full_size() -> str:
    model, ids = gpt2(256)
    seconds = in_turns(
        11,
        plain=lambda: train_step(model, ids, autocast=False),
        bare=lambda: bare_step(model, ids, autocast=False),
        full=lambda: ax.capture(model, ids, {"labels": ids}, autocast=False),
        cuda=lambda: ax.capture(model, ids, {"labels": ids}, dtype="bf16", rules="cuda"),
    )
    plain = seconds["plain"]
    return (
        f"GPT-2 124M, 256 tokens, against its plain float32 step ({plain:.2f} s): float32 capture "
        f"{seconds['full'] / plain:.2f} times, bfloat16 under CUDA's rules {seconds['cuda'] / plain:.2f} times; "
        f"a bare pair of modes with ranges {seconds['bare'] / plain:.2f} times"
    )


def _float32_step(captured: bool) -> None:
    model, ids = gpt2(256)
    if captured:
        ax.capture(model, ids, {"labels": ids}, autocast=False)
    else:
        train_step(model, ids, autocast=False)


def full_size_memory() -> str:
    plain, ours = (peak_bytes(_float32_step, captured) for captured in (False, True))
    return (
        f"GPT-2 124M, 256 tokens, float32: peak memory {ours / plain:.2f} times the plain step's {plain / 1e9:.2f} GB"
    )


BENCHMARKS = {"per_op": per_op, "full_size": full_size, "full_size_memory": full_size_memory}
