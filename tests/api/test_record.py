import copy

import pytest
import torch
from helpers import all_same_bits, line_of, one, rows
from torch import nn

import ampexplore as ax
from ampexplore.analysis import fallback
from ampexplore.view.display import wrapped


def setup(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.LayerNorm(8), nn.Linear(8, 2))
    return model, torch.optim.AdamW(model.parameters(), **options), torch.amp.GradScaler("cpu", init_scale=256)


def train(model, optimizer, scaler, steps=2):
    for _ in range(steps):
        for _ in range(2):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(torch.randn(3, 4)).float().square().mean()
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_loop_has_the_effects_that_it_has_unobserved(options):
    def state(model, optimizer, scaler):
        return model.state_dict(), optimizer.state_dict(), scaler.state_dict(), torch.get_rng_state()

    plain = setup(**options)
    train(*plain)
    expected = copy.deepcopy(state(*plain))
    model, optimizer, scaler = setup(**options)
    with ax.record() as run:
        train(model, optimizer, scaler)
    assert all_same_bits(state(model, optimizer, scaler), expected)

    table = run.table()
    assert run.stages == ("eager",)
    assert set(table.phase) == {"forward", "backward", "optimizer"}
    assert {row.module for row in rows(table, op="aten.addmm.default")} == {"0", "3"}
    assert {row.line for row in rows(table, op="aten.addmm.default")} == {line_of(train, "loss = model")}
    assert {row.phase for row in rows(table, line=line_of(train, "clip_grad_norm_"))} == {"optimizer"}
    assert not [row for row in rows(table, phase="optimizer") if row.reason and "float16" in row.why]
    assert {bool(row.forward_id) for row in rows(table, op="aten.mm.default")} == {True}
    assert [(step.scale, step.skipped) for step in run._captured.recording.scaler_steps] == [(256, False)] * 2


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_skipped_steps_are_told(options):
    model, optimizer, _ = setup(**options)
    before = copy.deepcopy(model.state_dict())
    with ax.record() as run:
        train(model, optimizer, torch.amp.GradScaler("cpu", init_scale=2.0**30))
    assert all_same_bits(model.state_dict(), before)
    assert "1,073,741,824, then 536,870,912. It found inf or NaN and skipped 2 of 2" in run.notes()[0]


def test_an_exception_passes_through_and_the_capture_is_there():
    half, full = torch.ones(2, 2).half(), torch.ones(2, 2)
    with pytest.raises(RuntimeError) as caught, ax.record() as run:
        half @ full
    assert run.exception is caught.value
    assert one(run.table(), op="aten.mm.default").in_dtypes == ("float16", "float32")
    assert [value.name for value in run._captured.recording.stages["eager"].nodes[-1].inputs] == ["half", "full"]


def test_an_interrupt_passes_through_and_leaves_no_mode():
    with pytest.raises(KeyboardInterrupt), ax.record() as run:
        torch.ones(2).sin()
        raise KeyboardInterrupt
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
    assert list(run.table().call) == ["ones", "sin"]


def test_cuda_rules_apply_within_the_block_alone():
    x = torch.ones(2, 2, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        with ax.record(rules="cuda") as run:
            inside = x.softmax(-1)
        after = x.softmax(-1)
    assert (inside.dtype, after.dtype) == (torch.float32, torch.bfloat16)
    assert (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")) == (torch.bfloat16, torch.float16)
    assert not torch.is_autocast_enabled("cuda")
    assert run._captured.recording.settings.imitated


def test_a_compiled_function_runs_uncompiled_and_stays_compiled():
    graphs = []
    compiled = torch.compile(lambda x: x.cos(), backend=lambda graph, _: graphs.append(graph) or graph)
    with ax.record() as run:
        compiled(torch.ones(2))
    assert "ran uncompiled" in run.notes()[0]
    assert not graphs
    compiled(torch.ones(2))
    assert len(graphs) == 1


def test_what_cannot_be_done_says_why():
    with ax.record() as run:
        with pytest.raises(RuntimeError, match="still being recorded"):
            run.table()
        with pytest.raises(RuntimeError, match="cannot nest"):
            ax.capture(torch.sin, torch.ones(2))
    with pytest.raises(ValueError, match="recorded from a block"):
        run.table("dynamo")
    with pytest.raises(ValueError, match="'cuda'"), ax.record(rules="tpu"):
        pass


def test_the_summary_starts_with_a_fall_back_to_float32():
    with ax.record(rules="cuda") as run:
        torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
    warning = wrapped(fallback.of(run._captured.recording))
    assert str(run).startswith(warning) and str(run).count(warning.splitlines()[0][:30]) == 1
