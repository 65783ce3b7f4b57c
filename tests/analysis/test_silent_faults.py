"""Faults of a step that raise nothing and leave the loss finite. More are among the programs in `cases/`."""

import pytest
import torch
import torch.nn.functional as F
from helpers import line_of
from outcomes import diagnosis_of
from programs import alarms
from steps import full_step, mlp
from torch import nn

import ampexplore as ax

pytestmark = pytest.mark.usefixtures("either_path")


def recorded_step(model, optimizer):
    with ax.record() as run:
        (model(torch.randn(8, 64).bfloat16()).float() - 1).square().mean().backward()
        optimizer.step()
    return run


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("form", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_weights_that_stand_still_in_any_optimizer(kind, form):
    model = nn.Linear(64, 64, bias=False).bfloat16()
    before = model.weight.detach().clone()
    (found,) = alarms(recorded_step(model, kind(model.parameters(), lr=1e-5, weight_decay=0, **form)).findings)
    said = float(found.message.partition("%")[0].split()[-1])
    assert found.check == "update-rounds-away"
    assert said == pytest.approx(100 * (model.weight == before).float().mean().item(), abs=5)
    assert "float32" in found.fix
    run = recorded_step(model, kind(model.parameters(), lr=1.0, weight_decay=0, **form))
    # Up to 2.13 at least, torch's fused SGD moves no bfloat16 weight on a CPU, however large the step.
    assert bool(alarms(run.findings)) == torch.equal(model.weight, before)
    for found in alarms(run.findings):
        assert "rounding would keep it, but _fused_sgd_" in found.message and "fused=False" in found.fix


def test_only_the_parameter_that_stalls_is_named():
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.RMSNorm(64)).bfloat16()
    (found,) = alarms(recorded_step(model, torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)).findings)
    assert (model[1].weight == 1).all() and "update to 1.weight is" in found.message


def test_the_copy_of_a_master_weight_may_stand_still():
    model = nn.Linear(16, 16, bias=False).bfloat16()
    master = model.weight.detach().float()

    def step(x):
        model(x).float().square().mean().backward()
        model.weight.data.copy_(master.sub_(model.weight.grad, alpha=1e-4))

    assert not alarms(ax.capture(step, torch.randn(4, 16).bfloat16(), autocast=False).diagnose())


def test_logging_the_size_of_an_update_is_no_compensation():
    def step(weight):
        before = weight.clone()
        weight.add_(torch.full_like(weight, 1e-4))
        return (weight - before).norm()

    found = ax.capture(step, torch.ones(32).bfloat16(), mode="no_grad").findings
    assert [finding.check for finding in alarms(found)] == ["update-rounds-away"]


def test_slow_running_statistics_in_half_precision():
    norm, x = nn.BatchNorm1d(8, momentum=1e-3).bfloat16(), (torch.randn(32, 8) * 1.5).bfloat16()
    (found,) = alarms(ax.capture(norm, x, mode="no_grad", autocast=False).diagnose())
    norm(x)
    assert (norm.running_var == 1).all() and found.check == "update-rounds-away" and "running_var" in found.message


def test_a_few_ruined_rows_that_the_whole_hides():
    def centred(x):
        return x.bfloat16().float() - x.mean(1, keepdim=True)

    x = torch.randn(2000, 16)
    x[7] += 300
    assert (centred(x) - (x - x.mean(1, keepdim=True))).norm() / centred(x).norm() < 0.02
    (found,) = alarms(ax.capture(centred, x, mode="no_grad").diagnose())
    assert found.line == line_of(centred, "bfloat16") and "worst row" in found.message


def test_an_overflow_that_zeroes_the_step_is_an_error():
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        (model(x).float() * 50).sum().backward()
        length = model.weight.grad.half().square().sum().sqrt()
        for weight in model.parameters():
            weight.grad /= length
        optimizer.step()

    run = ax.capture(step, torch.ones(16, 8), dtype="fp16", autocast=False)
    worst = diagnosis_of(run).mixed.worst
    (found,) = alarms(run.findings)
    assert (found.severity, found.line) == ("error", line_of(step, "length ="))
    assert worst.kind == "change" and worst.name in found.message


def test_a_fake_kernel_with_another_dtype():
    @torch.library.custom_op("silent::weigh", mutates_args=())
    def weigh(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        return x * gain

    @weigh.register_fake
    def fake(x, gain):
        return torch.empty_like(x)

    x = torch.randn(4, 4)
    wrong, right = (ax.capture(lambda x, g=g: weigh(x @ x, g), x, mode="no_grad") for g in (x, x.bfloat16()))
    (found,) = alarms(wrong.diagnose(compiled=True))
    assert (found.check, found.line) == ("fake-kernel-dtype", line_of(fake, "empty_like"))
    assert not alarms(right.diagnose(compiled=True))


def test_little_headroom_is_a_note_and_a_mask_is_not():
    def attend(x):
        scores = (x @ x.T).masked_fill(torch.eye(4, dtype=torch.bool), torch.finfo(torch.float16).min)
        return (scores + 1).softmax(-1)

    for size, wanted in ((10.0, []), (80.0, ["25,600"])):
        found = ax.capture(attend, torch.full((4, 4), size), dtype="fp16", mode="no_grad").findings
        assert [f.message.split("reaches ")[1][:6] for f in found if f.check == "low-headroom"] == wanted


def test_casts_that_cancel_are_a_note():
    x = torch.randn(32, 32).bfloat16()
    idle, useful = (
        ax.capture(fn, x, mode="no_grad").findings
        for fn in (lambda x: x.float().T.bfloat16() + 1, lambda x: x.float().exp().bfloat16())
    )
    assert [finding.check for finding in idle] == ["round-trip-cast"] and not useful


def test_trained_weights_are_not_sent_to_half_precision():
    def unrolled(x):
        with torch.autocast("cpu", torch.float16, cache_enabled=False):
            for _ in range(5):
                x = F.linear(x, layer.weight).tanh()
        return x.float().sum()

    layer = nn.Linear(32, 32)
    (found,) = (f for f in ax.capture(unrolled, torch.randn(2, 32), autocast=False).findings if "repeated" in f.check)
    assert "keep it in float32" in found.fix and "module.to" not in found.fix


def test_healthy_code_runs_three_more_times_at_most_and_the_verdict_says_of_what():
    model, runs = mlp(), []
    model[0].weight.register_hook(lambda grad: grad * 0.5)
    step = full_step(model, lambda x: (runs.append(1), model(x).float().square().mean())[1], torch.float16)
    found = ax.capture(step, torch.randn(32, 8), autocast=False).diagnose()
    assert not alarms(found) and len(runs) == 1 + 3
    said = " ".join(repr(found).split())
    assert "Checked:" in said and "8 gradients and the change of 24 stored tensors" in said and "loss scale" in said
