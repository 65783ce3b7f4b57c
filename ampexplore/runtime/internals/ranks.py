"""Keeps a rank to itself: no run of the user's code may communicate, since the other ranks would never answer."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from . import frames
from .dispatcher import unobserved
from .fakes import FakeTensor, active_fake_mode
from .hook_points import hook
from .ops import Op

_INSTEAD = "Use ax.record(replay=True) or `ampexplore run` on every rank."
_aliases = WeakIdKeyDictionary()


class NeedsOtherRanks(RuntimeError):
    """Running this code takes every rank, and only this one has been asked to."""


def in_job() -> bool:
    return dist.is_available() and dist.is_initialized()


def position() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if in_job() else (0, 1)


def has_peers() -> bool:
    """The "fake" backend answers by itself."""
    return position()[1] > 1 and dist.get_backend() != "fake"


def on_any_rank(flag: bool) -> bool:
    """The one collective of our own. Every rank must call it at the same point."""
    device = "cpu" if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
    total = torch.tensor([int(flag)], device=device)
    dist.all_reduce(total)
    return bool(total)


def least_timeout() -> float | None:
    """The seconds after which the most impatient group of this job gives up on a collective."""
    if not has_peers():
        return None
    c10d = dist.distributed_c10d
    timeouts = []
    for group in c10d._world.pg_map:
        for device in group._device_types:
            with suppress(AttributeError, RuntimeError):  # Not every backend tells.
                timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return min(timeouts, default=600.0)  # NCCL's default.


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, _loaded("torch.distributed.tensor", "DTensor"))


def unwraps_itself(types: Iterable[type]) -> bool:
    """Whether an op's tensors will turn it into local ops and collectives, which say more than it does."""
    wrappers = (
        _loaded("torch.distributed.tensor", "DTensor"),
        _loaded("torch.distributed._functional_collectives", "AsyncCollectiveTensor"),
    )
    return any(issubclass(kind, wrappers) for kind in types)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a DTensor that this rank holds. Any other tensor is its own."""
    while type(tensor) is not torch.Tensor and unwraps_itself([type(tensor)]):
        tensor = getattr(tensor, "_local_tensor" if is_dtensor(tensor) else "elem")
    return tensor


def is_planning(types: Iterable[type]) -> bool:
    """DTensor works out an op's sharding by running it on fake tensors of the global shapes."""
    if FakeTensor not in types and active_fake_mode() is None:
        return False
    files = (frame.f_code.co_filename for frame in frames.outward(sys._getframe(1)))
    return any(frames.in_torch_file(file, "distributed/tensor/_sharding_prop.py") for file in files)


def refuse_collective(op: Op) -> None:
    if has_peers():
        raise NeedsOtherRanks(f"The code calls {op.name}, which would wait for the other ranks. {_INSTEAD}")


def is_sharded(modules: Iterable[nn.Module], tensors: Iterable[torch.Tensor]) -> bool:
    kinds = tuple(_loaded("torch.distributed.fsdp", name) for name in ("FSDPModule", "FullyShardedDataParallel"))
    parts = [part for module in modules for part in module.modules()]
    weights = [*tensors, *(weight for part in parts for weight in part._parameters.values())]
    return any(isinstance(part, kinds) for part in parts) or any(map(is_dtensor, weights))


def sharded_refusal() -> NeedsOtherRanks:
    return NeedsOtherRanks(f"The model is sharded, so one rank cannot run it by itself. {_INSTEAD}")


@contextmanager
def alone(modules: list[nn.Module], tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Within the block, a DistributedDataParallel model runs as the plain model inside it."""
    with ExitStack() as stack:
        if has_peers():
            if is_sharded(modules, tensors):  # Stopping it at its first collective would leave it broken.
                raise sharded_refusal()
            _bypass_ddp(modules, stack)
        elif not in_job() and any(isinstance(module, DistributedDataParallel) for module in modules):
            _bypass_ddp(modules, stack)  # Its group has been destroyed.
        yield


def _bypass_ddp(modules: list[nn.Module], stack: ExitStack) -> None:
    wrappers = {part for module in modules for part in module.modules() if isinstance(part, DistributedDataParallel)}

    @hook(stack, "torch.nn.parallel.DistributedDataParallel.forward")
    def forward(_: Any, wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and wrapper not in wrappers:  # No name led to it.
            wrappers.add(wrapper)
            stack.enter_context(_parameters_unhooked([wrapper]))
        if wrapper.device_ids:
            device = torch.device(wrapper.device_type, wrapper.device_ids[0])
            (args,), (kwargs,) = dist.utils._to_kwargs(args, kwargs, device, False)
        return wrapper.module(*args, **kwargs)

    stack.enter_context(_parameters_unhooked(wrappers))


@contextmanager
def _parameters_unhooked(modules: Iterable[nn.Module]) -> Iterator[None]:
    """DDP's reducer listens to the real parameters' gradients, so aliases with the same memory take their place."""
    with ExitStack() as stack:
        for part in dict.fromkeys(part for module in modules for part in module.modules()):
            for name, real in list(part._parameters.items()):
                if type(real) is nn.Parameter and real.requires_grad:
                    with unobserved():
                        alias = part._parameters[name] = _aliases.setdefault(real, nn.Parameter(real.data))
                        alias.data = real.data
                        stack.callback(setattr, alias, "data", real.new_empty(0))
                    stack.callback(part._parameters.__setitem__, name, real)
        yield


def is_fsdp2(module: nn.Module) -> bool:
    """Whether `fully_shard` has been applied to this very module."""
    return hasattr(type(module), "_get_fsdp_state")


def fsdp2_state(module: Any) -> Any:
    """The object whose methods are FSDP2's hooks on this module."""
    return module._get_fsdp_state()


def fsdp2_policy(state: Any) -> Any:
    """That object's `MixedPrecisionPolicy`."""
    return state._mp_policy


def _loaded(module: str, name: str) -> Any:
    """A class for `isinstance`. If its module has not been imported, nothing is an instance of it."""
    return getattr(sys.modules.get(module), name, ())
