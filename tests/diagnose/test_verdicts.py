"""A diagnosis follows from what was measured. Expected values come from plain torch."""

import copy
import linecache

import pytest
import torch
from outcomes import diagnosis_of
from programs import alarms
from torch import nn

import ampexplore as ax


def rel(value, reference):
    return float((value.detach().double() - reference.detach().double()).norm() / reference.detach().double().norm())


def test_a_line_with_all_of_a_large_error_is_an_error():
    from transformers import LlamaConfig, LlamaForCausalLM

    def loses_digits(module, args, h):
        return (h + 16) - 16

    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 12, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=256, use_cache=False)).bfloat16()
    model.model.layers[1].mlp.register_forward_hook(loses_digits)
    first = ax.capture(model, torch.randint(256, (2, 32)), dtype="bfloat16", autocast=False, mode="no_grad").diagnose()[
        0
    ]
    assert (first.severity, first.line) == ("error", loses_digits.__code__.co_firstlineno + 1)


def test_a_diagnosis_that_could_not_be_made_is_not_clean():
    layer, scales = nn.Linear(8, 8), (2.0**power for power in range(100))
    run = ax.capture(lambda: layer(torch.ones(4, 8)) * next(scales), dtype="bfloat16", mode="no_grad")
    found = run.diagnose()
    assert not found.complete and str(found).startswith("Incomplete")
    with pytest.raises(AssertionError):
        ax.assert_clean(run)
    ax.assert_clean(run, ignore=["incomplete"])
    assert ax.capture(layer, torch.ones(4, 8), dtype="bfloat16").diagnose().complete


def test_a_failed_write_to_a_buffer_is_diagnosed():
    class Tracker(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            self.centre.lerp_(h.detach().mean(0), 0.01)
            return h

    model = Tracker(8, 8)
    model.register_buffer("centre", torch.zeros(8))
    assert ax.capture(model, torch.randn(4, 8), dtype="bf16").diagnose()[0].check == "dtype-mismatch"


@pytest.mark.parametrize("fill", [-1e9, -1e4])
def test_diagnose_sees_past_a_finite_mask(fill):
    net, x, mask = nn.Linear(32, 32), torch.randn(16, 32), torch.arange(32) >= 30

    def f(x):
        return ((net(x) + 200) - 200).float().masked_fill(mask, fill)

    with torch.autocast("cpu", torch.bfloat16):
        half = f(x)
    assert rel(half[:, ~mask], f(x)[:, ~mask]) > 0.3
    assert alarms(ax.capture(f, x, dtype="bfloat16").diagnose())


def test_diagnose_sees_fused_adam_lose_its_state_in_float16():
    half = nn.Linear(32, 32, bias=False).half()
    full, x = copy.deepcopy(half).float(), torch.randn(16, 32).half()
    start, opts = (
        full.weight.detach().clone(),
        [torch.optim.Adam(n.parameters(), 1e-2, fused=True) for n in (half, full)],
    )

    def step(net, opt):
        opt.zero_grad()
        (net(x.to(net.weight.dtype)).float().pow(2).mean() * 0.05).backward()
        opt.step()

    for _ in range(5):
        step(half, opts[0]), step(full, opts[1])
    with ax.record(replay=True) as run:
        step(half, opts[0])
    step(full, opts[1])
    assert rel(half.weight - start, full.weight - start) > 5
    assert alarms(run.diagnose())


def test_a_check_that_raises_leaves_the_verdict_incomplete(monkeypatch, checks_must_not_raise):
    monkeypatch.setattr("ampexplore.analysis.checks.facts.Facts.note_failed_checks", checks_must_not_raise)
    monkeypatch.setattr("ampexplore.analysis.checks.sums.check", lambda facts: 1 / 0)
    run = ax.capture(nn.Linear(8, 8), torch.randn(4, 8))
    found = run.diagnose()
    assert not found.complete and str(found).startswith("Incomplete") and "ZeroDivisionError" in str(found)
    assert (
        ax.capture(lambda x: x.half().square(), torch.full((4,), 300.0), dtype="fp16").diagnose()[0].check == "overflow"
    )


def blamed(run):
    """The check and the source text of the first alarm."""
    first = alarms(run.diagnose())[0]
    return first.check, linecache.getline(first.file, first.line)


def small_net():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)), torch.randn(8, 16)


def test_a_distribution_is_a_result_and_another_object_is_named():
    net, x = small_net()
    run = ax.capture(lambda: (x, torch.distributions.Normal((net(x) + 300) - 300, 1.0)), mode="no_grad")
    assert "+ 300" in blamed(run)[1]
    cache = type("Cache", (), {"__init__": lambda self, keys: setattr(self, "keys", keys)})
    assert "output[1] (Cache)" in " ".join(ax.capture(lambda: (x, cache(net(x))), mode="no_grad").diagnose().unchecked)


def test_a_list_of_numbers_is_one_result():
    net, x = small_net()
    run = ax.capture(lambda: net(x).tolist(), mode="no_grad")
    assert run.accuracy().attrs["rel_error"] == pytest.approx(rel(torch.tensor(run.output), net(x)))


def test_wrong_ids_count_whatever_their_offset():
    net, x = small_net()
    assert ax.capture(lambda: (net(x) * 0.1 + 100).argmax(-1) + 32000, mode="no_grad").repair().sites


def test_a_layer_that_two_lines_call_is_tried_for_each_alone():
    net, x = small_net()

    def guarded():
        loss = (net(x * 60).square() * 400).mean()
        return loss if loss.isfinite() else net(x).sum() * 0

    assert "x * 60" in blamed(ax.capture(guarded, dtype="fp16"))[1]


def test_the_reference_does_not_pack_in_half_precision():
    net, x = small_net()

    def packed():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (t.dtype, t.half()), lambda p: p[1].to(p[0])):
            return (net(x).float() * 1e-8).square().mean() * 1e16

    run = ax.capture(packed)
    assert alarms(run.diagnose()) and run.accuracy().attrs["grad_error"] == pytest.approx(1)


EDITS = {
    "decay": (1, lambda weight: weight.grad.add_(weight.data, alpha=0.1), "gradient-ignores-scale"),
    "hidden overflow": (100, lambda weight: weight.grad.nan_to_num_(0, 0, 0), "overflow"),
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("unscales_first", [False, True])
def test_an_edit_of_scaled_gradients(name, unscales_first):
    (net, x), (factor, edit, check) = small_net(), EDITS[name]
    optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu")

    def step():
        with torch.autocast("cpu", torch.float16):
            loss = net(x).float().square().mean() * factor
        scaler.scale(loss).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        for weight in net.parameters():
            edit(weight)
        scaler.step(optimizer)
        scaler.update()

    found = [(one.check, one.line) for one in alarms(ax.capture(step, autocast=False).diagnose())]
    assert found == ([] if unscales_first else [(check, edit.__code__.co_firstlineno)])


def test_what_a_step_leaves_in_grad_is_a_result():
    net, x = small_net()

    def compressed():
        (net(x).square().mean() * 1e-7).backward()
        for weight in net.parameters():
            weight.grad.copy_(weight.grad.half())

    assert ".half()" in blamed(ax.capture(compressed, autocast=False))[1]


def test_the_reference_keeps_the_gradients_of_earlier_micro_batches():
    net, x = (part.bfloat16() for part in small_net())
    optimizer = torch.optim.SGD(net.parameters(), 1.0, momentum=0.9)
    net(x.flip(1)).float().square().mean().backward()
    run = ax.capture(lambda: (net(x).float().square().mean().backward(), optimizer.step()), autocast=False)
    assert list(run.diagnose()) == []


def test_a_few_rows_of_a_large_tensor_are_followed():
    table, ids = nn.Embedding(32000, 8).bfloat16(), torch.randint(32000, (16,))
    optimizer = torch.optim.SGD(table.parameters(), 1e-4)
    run = ax.capture(lambda: (table(ids).float().square().sum().backward(), optimizer.step()), autocast=False)
    assert blamed(run)[0] == "update-rounds-away"

    net, x = small_net()
    net.register_buffer("queue", torch.zeros(4096, 16))
    assert (
        "+ 300" in blamed(ax.capture(lambda: net.queue[20:28].copy_((net(x) + 300) - 300)[0, 0] * 0, mode="no_grad"))[1]
    )


def test_nan_that_is_filled_in_on_purpose_is_padding():
    net, x = small_net()
    run = ax.capture(lambda: net(x).masked_fill(x > 1, torch.nan), mode="no_grad")
    assert run.repair().ok
    mixed = diagnosis_of(run).mixed
    assert mixed.is_healthy and len(mixed.of_kind("output")) == 1


def test_repair_mends_what_diagnose_finds_although_decisions_flip():
    net, x = small_net()[0], torch.randn(32, 16)

    def axes():
        features = net(x).float()
        return torch.linalg.eigh((features.T @ features).float())[1].abs().sum(0)

    run = ax.capture(axes)
    assert bool(run.repair().sites) == bool(alarms(run.diagnose()))


def test_a_uniform_draw_of_zero_is_not_shared_with_the_reference():
    x = torch.ones(4096, 4).bfloat16()
    run = ax.capture(lambda: x * (torch.rand_like(x[:, :1]) >= 1e-4), autocast=False, mode="no_grad")
    assert (run.output == 0).any() and "rand_like" in blamed(run)[1]


def test_what_follows_a_skipped_update_is_not_held_to_float32():
    net, x = small_net()
    optimizer, scaler = torch.optim.SGD(net.parameters(), 1.0), torch.amp.GradScaler("cpu", init_scale=2.0**26)

    def step():
        with torch.autocast("cpu", torch.float16):
            loss = net(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        with torch.autocast("cpu", torch.float16):
            return net(x)

    found = ax.capture(step, autocast=False).diagnose()
    assert alarms(found) == [] and "outputs and gradients: the gradients overflow" in " ".join(found.unchecked)
