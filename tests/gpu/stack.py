"""What people train with: the Trainer, compiled code, Triton, fused optimizers and FSDP2."""

import dataclasses
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ampexplore as ax

from .checks import Group, Skip, assert_no_alarm, finished, first_alarm, name_of, need, need_cuda

check = Group()


def checks(target):
    # The CPU's imitation of itself would only run the same slow script again.
    return check if target != "cpu" else [dataclasses.replace(one, compared=False) for one in check]


def mlp(device):
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64)).to(device)


def dtypes_of(table, *ops):
    return sorted({row.out_dtypes[0] for row in table.itertuples() if row.op in ops})


def matmul_dtypes(table):
    return dtypes_of(table, "aten.mm.default", "aten.addmm.default")


@check(each=("bf16", "fp16"), compared=True)
def trainer(side, precision):
    need("transformers", "accelerate")
    if precision == "fp16":
        need_cuda(side)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ampexplore", "run", Path(__file__).with_name("train.py"), "--step", "2"]
        command += ["--save", "step.ampx", *(("--rules", side.device) if side.imitated else ())]
        done = subprocess.run([*command, "--", side.device, precision], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-900:]
        table = ax.load(Path(folder, "step.ampx")).table()
    assert matmul_dtypes(table) == [{"bf16": "bfloat16", "fp16": "float16"}[precision]], matmul_dtypes(table)
    return {"phases": sorted(set(table.phase)), "scaler": any("non_finite_check" in op for op in table.op)}


@check(spoils=True)
def reduce_overhead(side):
    """On a CPU there are no CUDA graphs, and Inductor would need a C++ compiler."""
    model, x = mlp(side.device), torch.randn(8, 64, device=side.device)
    if side.device == "cuda":
        need("triton")
    compiled = torch.compile(
        model, **{"mode": "reduce-overhead"} if side.device == "cuda" else {"backend": "aot_eager"}
    )

    def train():
        with torch.autocast(side.device, torch.bfloat16):
            loss = compiled(x)[:, 0].square().mean()
        loss.backward()
        results = loss.item(), model[0].weight.grad.norm().item()
        model.zero_grad()
        return results

    before = [train() for _ in range(3)][-1]  # The third replays the graph.
    run = finished(ax.capture(compiled, x, dtype="bf16"))
    assert matmul_dtypes(run.table()) == ["bfloat16"]
    assert_no_alarm(run.diagnose())
    with ax.record() as recorded:
        train()
    assert matmul_dtypes(recorded.table()) == ["bfloat16"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert train() == before


@check()
def compiled_stages(side):
    model, x = mlp(side.device), torch.ones(2, 64, device=side.device)
    run = ax.capture(model, x, dtype="fp16")
    for stage in ("dynamo", "aot_forward", "aot_backward", "compiled_autograd", "inductor"):
        assert run.table(stage).attrs["status"] == "ok", (stage, run.notes(stage))
    with torch.autocast(side.device, torch.float16):
        assert dtypes_of(run.table("aot_forward"), "aten.native_layer_norm.default") == [name_of(model(x).dtype)]
    assert matmul_dtypes(run.table("aot_forward")) == matmul_dtypes(run.table("aot_backward")) == ["float16"]


@check(spoils=True)
def triton_kernel(side):
    need("triton")
    if side.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    from .triton_kernel import Double

    x = torch.tensor([1.0, -3.0], device=side.device, requires_grad=True)
    torch.full((2,), math.nan, device=side.device)  # Stale NaNs for `empty` to find.
    run = finished(ax.capture(lambda x: Double.apply(x.half()).sum(), x))
    table = run.table()
    forward, backward = table[table.op.str.startswith("Double.")].itertuples()
    assert (forward.op, backward.op, backward.forward_id) == ("Double.forward", "Double.backward", forward.id)
    assert (forward.out_dtypes, forward.max_abs, run.output.item()) == (("float16",), 6, -4), forward
    assert not table.nonfinite.sum()
    assert forward.kind == backward.kind == "opaque" or side.device == "cpu"  # The interpreter writes with ops.
    assert first_alarm(ax.capture(Double.apply, x.detach().half() * 2e4, mode="no_grad").findings) == "overflow"


@check(each=("fused", "foreach"))
def adamw(side, kind):
    for scale, overflows in ((8.0, False), (2.0**30, True)):
        model, x = nn.Linear(8, 8).to(side.device), torch.randn(4, 8, device=side.device)
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        scaler, before = torch.amp.GradScaler(side.device, init_scale=scale), model.weight.detach().clone()

        def step(model, x, optimizer, scaler):
            with torch.autocast(side.device, torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        finished(ax.capture(step, (model, x, optimizer, scaler), autocast=False))
        assert torch.equal(before, model.weight) and not optimizer.state and scaler.get_scale() == scale
        with ax.record() as run:
            step(model, x, optimizer, scaler)
        assert torch.equal(before, model.weight) == overflows
        assert overflows or any(f"_{kind}_" in op for op in run.table().query("phase == 'optimizer'").op)
        assert_no_alarm(run.findings)


@check(spoils=True)
def fsdp2(side):
    """One rank, since NCCL refuses two on one GPU."""
    backend = "nccl" if side.device == "cuda" else "gloo"
    if not dist.is_available() or not dist.is_backend_available(backend):
        raise Skip(f"this torch has no {backend}")
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    model, mesh = mlp(side.device), dist.init_device_mesh(side.device, (1,))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(size):
        with ax.record() as run:
            loss = model(torch.randn(8, 64, device=side.device) * size)[:, 0].float().square().mean()
            dist.all_reduce(loss.detach().clone())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return run

    healthy = step(1)
    assert matmul_dtypes(healthy.table()) == ["float16"] and "fsdp" in set(healthy.table().reason)
    assert_no_alarm(healthy.findings)
    assert first_alarm(step(1e6).findings) == "overflow"
    dist.destroy_process_group()
