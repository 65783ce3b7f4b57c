"""A diagnosis follows from what was measured. Expected values come from plain torch."""

import copy

import pytest
import torch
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
