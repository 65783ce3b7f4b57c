"""A verdict covers all that a step does, or says that it is incomplete."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ampexplore as ax
from ampexplore.recorder.eager import recorder


def alarms(found):
    return [(finding.check, finding.severity) for finding in found if finding.severity != "note"]


def ruined(x):
    return (x.bfloat16() + 1000) - 1000


def in_pool(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(ruined, x).result().float()


def in_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(ruined(x)), daemon=True)
    thread.start()
    thread.join()
    return results[0].float()


@pytest.mark.parametrize("fn", [in_pool, in_thread])
def test_work_on_a_thread_leaves_the_verdict_incomplete(fn):
    x = torch.rand(64)
    assert not fn(x).any()
    run = ax.capture(fn, x, mode="no_grad")
    assert not run.findings.complete and not run.diagnose().complete


def test_a_thread_that_nothing_waits_for_is_no_part_of_the_step():
    def logs(x):
        threading.Thread(target=int).start()
        return x * 2

    assert ax.capture(logs, torch.ones(2), mode="no_grad").findings.complete


def test_a_full_recording_leaves_the_verdict_incomplete(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_OPS", 2)
    assert ax.capture(lambda x: x + 1, torch.ones(2), mode="no_grad").findings.complete
    assert not ax.capture(lambda x: x + 1 + 2 + 3, torch.ones(2), mode="no_grad").findings.complete


def test_a_branch_in_half_precision_leaves_the_verdict_incomplete():
    def branches(x):
        return torch.cond(x.sum() > 0, lambda x: (x + 1000) - 1000, lambda x: x.clone(), (x,))

    assert not ax.capture(branches, torch.rand(8).bfloat16(), mode="no_grad").findings.complete


def test_a_write_through_an_earlier_numpy_view_is_undone():
    stored = torch.zeros(4)
    view = stored.numpy()[1:]

    def counts(x):
        view[:] += 1
        return x + stored

    assert ax.capture(counts, torch.ones(4), mode="no_grad").output.tolist() == [1, 2, 2, 2]
    assert not stored.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("garbage", [0.0, 1e30, torch.nan])
def test_what_is_written_into_an_argument_is_judged(dtype, garbage):
    def kernel(x, out, offset):
        out.copy_((x.bfloat16() + offset) - offset)

    x, out = torch.rand(64), torch.full((64,), garbage, dtype=dtype)
    assert not ruined(x).any()
    healthy, faulty = (ax.capture(kernel, (x, out, offset), mode="no_grad").diagnose() for offset in (0, 1000))
    assert not alarms(healthy) and healthy.complete
    assert alarms(faulty) == [("ruinous-rounding", "error")]
    assert faulty[0].line == kernel.__code__.co_firstlineno + 1


def test_a_mask_that_is_written_into_an_argument_is_no_error():
    def masks(scores):
        return scores.masked_fill_(scores < 0, torch.finfo(scores.dtype).min).softmax(-1)

    assert not alarms(ax.capture(masks, torch.randn(4, 32).half(), dtype="float16", mode="no_grad").diagnose())


def test_what_is_written_into_an_argument_is_compared():
    def verdict(*sides):
        return ax.compare(*(ax.capture(fn, args, mode="no_grad") for fn, *args in sides)).verdict

    def scales(x, factor):
        x.mul_(factor)
        return x.new_ones(3)

    def fills(x, out):
        return out.copy_(x.masked_fill(x < 0, -torch.inf))

    x = torch.randn(4)
    assert verdict((scales, x, 2), (scales, x, 2)) == "identical"
    assert verdict((scales, x, 2), (scales, x, 3)) == "differs"
    assert verdict((scales, x, 1), (scales, x, 3)) == "differs"
    assert verdict((lambda x: x.relu_() * 2, x), (lambda x: x.relu() * 2, x)) == "identical"
    assert verdict((fills, x, torch.zeros(4)), (fills, x, torch.full((4,), 1e30))) == "identical"


@pytest.mark.parametrize(("earlier", "is_lost"), [(4, False), (600, True)])
def test_a_gradient_that_has_stopped_growing(earlier, is_lost):
    layer, x = nn.Linear(4, 4).bfloat16(), torch.ones(4, 4).bfloat16()

    def micro_batch():
        layer(x).float().sum().backward()

    for _ in range(earlier):
        micro_batch()
    assert (layer.bias.grad[0] < 4 * earlier) == is_lost
    found = ax.capture(micro_batch, autocast=False).diagnose()
    assert alarms(found) == [("accumulation-stalls", "warning")] * is_lost


@pytest.mark.parametrize("guard", ["each", "norm", "none", "ignored"])
def test_a_loss_scale_by_hand_may_overflow_if_the_update_is_skipped(guard):
    layer, x = nn.Linear(4, 4), torch.ones(2, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)

    def step():
        with torch.autocast("cpu", torch.float16):
            loss = layer(x).float().sum()
        (loss * 65536 / 1.5).backward()  # Twice that is beyond float16.
        if guard == "norm":
            is_finite = torch.nn.utils.clip_grad_norm_(layer.parameters(), 65536).isfinite()
        else:
            is_finite = guard == "none" or all(weight.grad.isfinite().all() for weight in layer.parameters())
        if is_finite or guard == "ignored":
            optimizer.step()
        optimizer.zero_grad()
        return loss

    found = ax.capture(step, autocast=False).diagnose()
    step()
    if layer.weight.isfinite().all():
        assert [(finding.check, finding.severity) for finding in found[:1]] == [("loss-scale-overflow", "note")]
    else:
        assert found[0].severity == "error"
    assert layer.weight.isfinite().all() == (guard in ("each", "norm"))


def test_a_loss_that_is_tested_and_replaced():
    def loss_or_zero(x):
        loss = x.exp().float().mean()
        return loss if loss.isfinite() else x.sum() * 0

    x = torch.full((4,), 12.0)
    assert loss_or_zero(x.half()) == 0 < loss_or_zero(x)
    run = ax.capture(loss_or_zero, x.half(), dtype="float16", mode="no_grad")
    assert alarms(run.findings) == [("overflow", "warning")]
    assert alarms(run.diagnose()) == [("overflow", "error")]


@pytest.mark.filterwarnings("ignore:ampexplore")
@pytest.mark.parametrize(("size", "bad_step"), [(12.0, 1), (-30.0, None)], ids=["replaced", "truly zero"])
def test_watching_finds_a_replaced_loss_in_a_step_that_is_not_sampled(size, bad_step):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)

    def loss_or_zero(x):
        loss = layer(x).exp().float().mean()
        return loss if loss.isfinite() else layer.weight.sum() * 0

    guard, losses = ax.watch(loss_or_zero), []
    for value in (1.0, size, 1.0):
        with torch.autocast("cpu", torch.float16):
            losses.append(guard(torch.full((2, 1), value)))
        losses[-1].backward()
    assert losses[1] == 0 and guard.step == bad_step


def test_a_scalar_on_the_imitated_device_is_rounded():
    def products(h, on_device):
        return h * on_device, h / on_device, h * torch.tensor(1e5), h * 1e5

    h, scalar = torch.full((4,), 0.25).half(), torch.tensor(1e5)
    found = ax.capture(products, (h, scalar), dtype="float16", rules="cuda", mode="no_grad").output
    wanted = h * scalar.half(), h / scalar.half(), (h.float() * 1e5).half(), (h.float() * 1e5).half()
    assert all(map(torch.equal, found, wanted))


def test_the_imitations_own_casts_in_compiled_code_draw_no_alarm():
    def on_cpu(x):
        kept = x.cpu()
        return kept @ kept.T

    run = ax.capture(on_cpu, torch.randn(4, 4), dtype="float16", rules="cuda", mode="no_grad")
    found = run.diagnose(compiled=True)
    assert run.output.dtype is torch.float32 and not alarms(found) and not found.complete


def test_a_batch_norm_in_a_checkpoint_compiles():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)

    found = ax.capture(checkpointed, torch.randn(16, 4, requires_grad=True)).diagnose(compiled=True)
    assert not alarms(found) and found.complete and not model[1].running_mean.any()


def test_a_fake_capture_says_that_a_workspace_is_not_counted():
    lstm, x = nn.LSTM(4, 4), torch.randn(3, 2, 4)
    real, fake = (ax.capture(lstm, x, fake=fake, autocast=False).cost().attrs for fake in (False, True))
    is_said = any("workspace" in note for note in fake["notes"])
    assert is_said == (fake["saved_bytes"] != real["saved_bytes"])


def test_a_repair_of_code_that_returns_nothing_names_no_figure():
    def returns_nothing(x):
        x @ x

    assert repr(ax.capture(returns_nothing, torch.ones(2, 2), mode="no_grad").repair()).startswith(
        "Nothing was compared"
    )
