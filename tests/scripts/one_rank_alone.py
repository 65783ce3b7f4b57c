"""Rank 0 alone asks for things that run code again. The job must go on as if it had not."""

import copy
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ampexplore as ax

dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
torch.manual_seed(0)
plain = nn.Sequential(nn.Linear(8, 6, bias=False), nn.LeakyReLU(), nn.Linear(6, 4, bias=False))
x = torch.randn(3, 8)


def train(model, watched, bad_value):
    """The guard and its warnings. The second batch is bad on rank 1."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss(x):
        return model(x).square().sum(-1).sqrt().float().mean()

    guard = ax.watch(loss, optimizer=optimizer) if watched else loss
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for step in range(2):
            with torch.autocast("cpu", torch.float16):
                value = guard(x * (bad_value if (step, rank) == (1, 1) else 1))
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
    return guard, " ".join(str(warning.message) for warning in said)


def ddp():
    return nn.parallel.DistributedDataParallel(copy.deepcopy(plain))


model, sharded = ddp(), fully_shard(copy.deepcopy(plain), mesh=mesh)
if rank == 0:
    run = ax.capture(model, x, loss=lambda y: y.float().sum())
    assert run.exception is None and not run.table().op.str.contains("c10d").any()
    assert [finding for finding in run.diagnose() if finding.severity != "note"] == []
    assert run.table("aot_backward").op.eq("aten.mm.default").sum() == 3
    with pytest.raises(RuntimeError, match="sharded, so one rank cannot run it"):
        ax.capture(sharded, x)
    assert "would wait for the other ranks" in str(ax.capture(dist.all_reduce, x).exception)
    assert "would wait for the other ranks" in str(ax.capture(dist.barrier).exception)
    talking = ax.capture(lambda x: dist.all_reduce(x * 2), x)
    talking.diagnose()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert talking.table("aot_forward").attrs["status"] != "ok"

for bad_value in (1e4, 0.0):  # A loss that overflows, and a finite loss with NaN gradients.
    unwatched, watched = ddp(), ddp()
    train(unwatched, False, bad_value)
    guard, _ = train(watched, True, bad_value)
    torch.testing.assert_close(watched.state_dict(), unwatched.state_dict(), rtol=0, atol=0, equal_nan=True)
    assert guard.step == (1 if rank == 1 else None)
    assert rank == 0 or guard.capture.diagnose()[0].severity == "error"

model, scaler = ddp(), torch.amp.GradScaler("cpu")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(2):  # The scale is too high for rank 1 alone. DDP makes new buckets in the second step.
    with ax.record() as run:
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().mean() * (100 if rank else 1e-3)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    found = {finding.check: finding.severity for finding in run.findings}
    assert set(found.values()) == {"note"} and ("nonfinite-from-other-rank" in found) == (rank == 0), run.findings

guard, said = train(sharded, True, 1e4)
assert guard.capture is None and (rank == 0 or (guard.step == 1 and "sharded" in said))

split = parallelize_module(copy.deepcopy(plain), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
with ax.record() as run, torch.autocast("cpu"):
    split(x).sum()
table = run.table()
assert list(table.query("op == 'aten.mm.default'").out_shapes) == [((3, 3),), ((3, 4),)]
assert set(table.reason.dropna()) == {"autocast"}
assert list(table.query("op == '_c10d_functional.all_reduce.default'").in_dtypes) == [("bfloat16",)]

total = torch.tensor(rank + 1.0)
dist.all_reduce(total)
assert total == 3
time.sleep(0.5)  # A Gloo thread that still holds a tensor when Python exits aborts the process: pytorch#190489.
dist.destroy_process_group()
