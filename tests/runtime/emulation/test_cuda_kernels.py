"""What CUDA's kernels do beyond autocast's lists: scalars, attention, TF32, fused dropout and graph replays."""

import subprocess
import sys
import textwrap
from contextlib import nullcontext

import pytest
import torch
from helpers import one
from pages import pick_view, viewer_of, visit
from playwright.sync_api import expect
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import ampexplore as ax
from ampexplore.runtime.emulation import attention, fused_dropout

F16, BF16 = torch.float16, torch.bfloat16
MATMUL = torch.backends.cuda.matmul


def capture(fn, *args, **settings):
    run = ax.capture(fn, args, **{"rules": "cuda", "dtype": "fp16"} | settings)
    if run.exception:
        raise run.exception
    return run


def alarms(findings):
    return [(finding.check, finding.message) for finding in findings if finding.severity != "note"]


def in_place(change):
    def fn(h):
        change(h := h.clone())
        return h

    return fn


SCALARS = {
    "add": lambda h: h + 1e5,
    "add on the left": lambda h: 2049 + h,
    "sub": lambda h: -h - 1e5,
    "rsub": lambda h: 1e5 - h.abs(),
    "alpha": lambda h: torch.add(h * 0, h, alpha=1e-8),
    "add_": in_place(lambda h: h.add_(1e5)),
    "out": in_place(lambda h: torch.add(h, 1e5, out=h)),
    "clamp": lambda h: h.clamp(-1e9, 1e9),
    "clamp_min_": in_place(lambda h: h.clamp_min_(-1e9)),
    "hardtanh": lambda h: F.hardtanh(h, -1e5, 1e5),
    "mul": lambda h: h * 1e-8,
    "div": lambda h: h / 1e5,
    "lerp": lambda h: torch.lerp(h * 0, h, 1e-8),
    "addcmul": lambda h: torch.addcmul(h * 0, h, h, value=1e-8),
    "addcdiv": lambda h: torch.addcdiv(h * 0, h * 0 + 1, h, value=1e5),
    "leaky_relu": lambda h: F.leaky_relu(h, 1e-8),
    "addmm_": in_place(lambda h: h[None].addmm_(h[None] * 1, h.expand(2, 2) * 1, beta=0, alpha=1e-8)),
    "foreach add": lambda h: torch._foreach_add([h * 0], [h], alpha=1e-8)[0],
    "foreach add_": in_place(lambda h: torch._foreach_add_([h], [1e5])),
    "foreach mul_": in_place(lambda h: torch._foreach_mul_([h], 1e-8)),
    "foreach clamp": lambda h: torch._foreach_clamp_min([h], -1e9)[0],
    "foreach addcmul": lambda h: torch._foreach_addcmul([h * 0], [h], [h], 1e-8)[0],
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_scalar_beside_a_half_tensor_stays_float32(name):
    h = torch.tensor([-6e4, -4e4], dtype=F16)
    run = capture(SCALARS[name], h, mode="no_grad", autocast=False)
    wanted = SCALARS[name](h.float()).half()
    assert wanted.isfinite().all() and wanted.all()
    torch.testing.assert_close(run.output, wanted, rtol=0, atol=0)
    assert alarms(run.findings) == []


def test_comparisons_and_fills_round_their_scalar_as_on_cuda():
    h = torch.tensor([2048.0], dtype=F16)
    assert capture(lambda h: h == 2049, h).output.item()
    assert "overflow" in str(ax.capture(lambda h: h.masked_fill(h > 0, -1e9), h, rules="cuda").exception)


def test_a_clamp_beyond_the_range_has_a_gradient():
    def step(x):
        return torch.autograd.grad(F.hardtanh(x.half().clamp(-1e9, 1e9), -1e5, 1e5).sum(), x)[0]

    assert capture(step, torch.ones(2, requires_grad=True)).output.tolist() == [1, 1]


def attention_path(backend=None, size=16, heads=2, masked=False, **settings):
    q, k = torch.randn(1, 2, 8, size, requires_grad=True), torch.randn(1, heads, 8, size)
    mask = torch.ones(8, 8, dtype=torch.bool).tril() if masked else None

    def attend(q, k):
        with sdpa_kernel(backend) if backend else nullcontext():
            return F.scaled_dot_product_attention(q.half(), k.half(), k.half(), mask, enable_gqa=True)

    run = capture(attend, q, k, **settings)
    wanted = F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)
    torch.testing.assert_close(run.output.float(), wanted, atol=1e-2, rtol=0)
    return run, "fused" if run.table().op.str.contains("attention").any() else "math"


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("name", ["EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "FLASH_ATTENTION", "MATH"])
def test_attention_may_name_a_cuda_kernel(name, autocast):
    run, path = attention_path(getattr(SDPBackend, name), autocast=autocast)
    assert path == ("math" if name == "MATH" else "fused")
    assert 0 < run.accuracy().attrs["rel_error"] < 2e-3


def test_compiled_stages_take_a_fused_only_kernel_outside_autocast():
    run, _ = attention_path(SDPBackend.EFFICIENT_ATTENTION, autocast=False)
    assert run.table("aot_forward").op.str.contains("attention").any()
    assert run.table("aot_backward").op.str.contains("attention.*backward").any()


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        ({"size": 12}, "fused"),  # Flash attention pads the heads, and takes no mask.
        ({"size": 12, "masked": True}, "math"),
        ({"size": 260}, "math"),
        ({"size": 264}, "fused"),
        ({"heads": 1, "masked": True}, "math"),
    ],
    ids=str,
)
def test_attention_is_unfused_where_cudas_kernels_refuse_it(call, wanted):
    run, path = attention_path(**call)
    assert path == wanted
    assert ((1, 2, 8, 8) in set(run.saved_tensors().query("dtype == 'float32'")["shape"])) or path == "fused"


def test_a_named_kernel_that_refuses_the_call_raises():
    with pytest.raises(RuntimeError, match="No available kernel"):
        attention_path(SDPBackend.FLASH_ATTENTION, masked=True)


def test_the_padding_of_attentions_logsumexp_is_no_overflow():
    def step(q, factor):
        attended = F.scaled_dot_product_attention(q, q, q, dropout_p=0.1)
        paddings.append(attended.grad_fn._saved_log_sumexp)
        return attended * factor

    q, paddings = torch.randn(1, 2, 10, 8, requires_grad=True), []
    probing = capture(step, q, 1.0, loss=lambda y: y.float().square().mean(), loss_scale=2.0**30)
    assert paddings[0].shape == (1, 2, 32) and paddings[0][..., 10:].isposinf().all()
    assert alarms(probing.findings) == [] and probing.findings
    overflowing = capture(step, q, 6e4)
    blamed = [finding.nodes[0] for finding in overflowing.findings if finding.severity != "note"]
    assert blamed == [one(overflowing.table(), op="aten.mul.Tensor", phase="forward").id]


TF32_SWITCHES = {
    "allow_tf32": lambda: setattr(MATMUL, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "fp32_precision": lambda: setattr(MATMUL, "fp32_precision", "tf32"),
    "generic": lambda: torch.backends.set_flags("tf32"),
}
# TF32 has 11 significant bits, so it counts in twos from 2,048.
ODD, ONE = torch.full((1, 1), 2049.5), torch.ones(1, 1)


@pytest.mark.parametrize("switch", TF32_SWITCHES)
def test_tf32_is_recorded_imitated_and_off_in_the_reference(switch):
    assert capture(torch.addmm, ODD, ODD, ONE, autocast=False).output.item() == 2 * 2049.5
    TF32_SWITCHES[switch]()
    run = capture(torch.addmm, ODD, ODD, ONE, autocast=False)
    assert run.output.item() == 2049.5 + 2050
    assert one(run.table(), op="aten.addmm.default").math_mode == "tf32"
    accuracy = run.accuracy()
    assert accuracy.attrs["rel_error"] == pytest.approx(0.5 / 4099, rel=1e-3)
    assert accuracy.share.tolist() == pytest.approx([1], rel=1e-3)
    assert MATMUL.fp32_precision == "tf32"


def test_convolutions_use_tf32_by_default_on_cuda_only():
    x, weight = ODD.expand(1, 2, 1).clone().requires_grad_(), torch.ones(2, 2, 1)
    run = capture(F.conv1d, x, weight, autocast=False)
    assert run.output.unique().item() == 2 * 2050
    for stage, op in (("eager", "convolution"), ("eager", "convolution_backward"), ("aot_forward", "convolution")):
        assert one(run.table(stage), op=f"aten.{op}.default").math_mode == "tf32"
    depthwise = capture(lambda x: F.conv1d(x, weight[:, :1], groups=2), x, autocast=False)
    others = [capture(F.conv1d, x, weight, autocast=False, rules=rules) for rules in ("cpu", "mps")]
    assert [other.output.unique().item() for other in (depthwise, *others)] == [2049.5, 4099, 4099]
    assert all(other.table().math_mode.isna().all() for other in (depthwise, *others))


def test_the_viewer_shows_tf32(browser, tmp_path):
    run = capture(nn.Conv1d(2, 2, 1), torch.ones(1, 2, 4), autocast=False, mode="no_grad")
    with visit(browser, run.to_html(tmp_path / "report.html", "eager").as_uri()) as page:
        viewer = viewer_of(page)
        pick_view(viewer, "graph")
        viewer.get_by_text("TF32", exact=True).wait_for(timeout=5000)
        viewer.locator("button.box[data-node=e0]").click(timeout=5000)
        expect(viewer).to_contain_text("may round its operands to 10 bits")


class Angles(nn.Module):
    def forward(self, positions, rates):
        angles = positions @ rates
        return angles.float().sin()


@pytest.mark.parametrize("autocast", [True, False])
def test_float32_sites_and_the_pasted_code_turn_tf32_off(autocast):
    inputs = torch.arange(4096.0)[:, None], torch.logspace(0, -1, 8)[None]
    MATMUL.allow_tf32 = True
    model = Angles()
    fix = capture(model, *inputs, mode="no_grad", autocast=autocast).repair()
    assert fix.ok
    exec(fix.code, {"model": model})
    torch.testing.assert_close(capture(model, *inputs, autocast=autocast).output, (inputs[0] * inputs[1]).sin())
    assert MATMUL.allow_tf32 and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("autocast", [True, False])
def test_a_finding_about_lost_digits_says_to_turn_tf32_off(autocast):
    inputs = torch.arange(4096.0)[:, None], torch.logspace(0, -1, 8)[None]
    assert all("TF32" not in found.fix for found in capture(Angles(), *inputs, autocast=autocast).diagnose())
    MATMUL.allow_tf32 = True
    found = capture(Angles(), *inputs, autocast=autocast).diagnose()[0]
    assert found.severity == "error" and ("TF32" in found.message) is not autocast
    exec(found.fix.split("`")[-2])
    assert not MATMUL.allow_tf32


@pytest.mark.parametrize("before", [None, *TF32_SWITCHES])
def test_settings_that_the_code_changes_are_put_back(before):
    def read():
        getters = [torch.get_float32_matmul_precision, lambda: MATMUL.allow_tf32, lambda: MATMUL.fp32_precision]
        getters += [lambda: MATMUL.allow_fp16_accumulation, lambda: torch.backends.mkldnn.matmul.fp32_precision]
        for getter in getters:
            try:
                yield getter()
            except RuntimeError:
                yield "raises"

    def step(switch):
        switch()
        MATMUL.allow_fp16_accumulation = True
        raise ValueError

    TF32_SWITCHES.get(before, lambda: None)()
    wanted = list(read())
    for switch in (*TF32_SWITCHES.values(), lambda: torch.set_float32_matmul_precision("highest")):
        assert isinstance(ax.capture(step, (switch,)).exception, ValueError)
        assert list(read()) == wanted


@pytest.mark.slow  # Only a new process is sure to have settings that were never set.
def test_a_setting_that_was_never_set_still_follows_the_generic_one():
    script = """
        import sys, torch, ampexplore as ax
        if sys.argv[1:]:
            ax.capture(torch.nn.Conv1d(2, 2, 1), torch.randn(1, 2, 4), rules="cuda").accuracy()
        torch.backends.fp32_precision = "ieee"
        print(torch.backends.cudnn.conv.fp32_precision)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.check_output([*command, "capture"]) == subprocess.check_output(command)


def test_float16_accumulation_is_recorded_and_imitated():
    a = torch.cat([torch.full((2, 256), 30.0), torch.full((2, 256), -30.0)], 1)
    b, bias = torch.full((512, 2), 10.0), torch.ones(2)
    assert capture(torch.addmm, bias, a, b).output.unique().item() == 1
    MATMUL.allow_fp16_accumulation = True
    run = capture(torch.addmm, bias, a, b)
    assert run.output.isinf().all()  # Half-way, the sum is 76,800.
    assert one(run.table(), op="aten.addmm.default").math_mode == "fp16_accumulation"
    assert capture(torch.addmm, bias, a[:, :40], b[:40] / 10).output.unique().item() == 1201
    assert capture(torch.addmm, bias, a, b, dtype=BF16).table().math_mode.isna().all()


@pytest.fixture
def other_masks(monkeypatch):
    """As on a GPU, the fused kernel does not draw the masks that float32 attention draws."""
    noise = attention._noise
    monkeypatch.setattr(attention, "_noise", lambda *args: noise(*args).flip(-1))


@pytest.mark.parametrize("form", ["train", "no_grad", "checkpoint"])
def test_dropout_in_fused_attention_is_no_rounding_error(other_masks, form):
    layer, x = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.4, activation="gelu"), torch.randn(6, 2, 16)
    fn = (lambda layer, x: checkpoint(layer, x, use_reentrant=False)) if form == "checkpoint" else nn.Module.__call__
    run = capture(fn, layer, x, mode="no_grad" if form == "no_grad" else "train")
    attrs, found = run.accuracy().attrs, run.diagnose()
    assert attrs["rel_error"] < 2e-3 and (attrs["grad_error"] or 0) < 5e-3 and alarms(found) == []
    assert "was off" in " ".join(attrs["notes"]) and "was off" in " ".join(found.unchecked)
    assert len(run.repair().sites) == 0
    q = torch.randn(1, 1, 8, 8)
    assert not F.scaled_dot_product_attention(q, q, q, dropout_p=1.0).any()  # Afterwards, dropout is back.


def test_one_forward_shows_whether_a_step_with_fused_dropout_repeats():
    layer, factor, passes = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.4, activation="gelu"), [1.0], []
    layer.linear1.weight.register_hook(lambda _: passes.append("backward"))
    layer.register_forward_hook(lambda *_: passes.append("forward"))
    x = torch.randn(6, 2, 16)
    steady, changed = (capture(lambda x: layer(x) * factor[0], x) for _ in range(2))
    passes.clear()
    steady.accuracy()
    assert passes == ["forward", "backward", "forward", "backward", "forward"]
    factor[0] = 2.0
    with pytest.raises(ax.StaleCapture, match="does not repeat"):
        changed.accuracy()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_the_dropout_of_an_rnn_can_be_switched_off(kind):
    layer, x = kind(4, 4, num_layers=2, dropout=0.5), torch.randn(3, 2, 4)
    packed = nn.utils.rnn.pack_padded_sequence(x, [3, 3])
    with fused_dropout.switched_off():
        results = layer(x)[0], layer(packed)[0].data.view_as(x)
    dropped, wanted = layer(x)[0], layer.eval()(x)[0]
    torch.testing.assert_close(results, (wanted, wanted))
    assert not torch.allclose(dropped, wanted) and results[0].requires_grad


def test_cudnns_dropout_state_is_noted():
    def kernel(x, weights, stride, buffer, hx, *_):
        return x + 1, hx + 1, hx + 1, x.new_empty(0), x.new_empty(0)

    def step(x, dropout):
        return torch._cudnn_rnn(x, [x], 1, None, x, None, 1, 2, 0, 2, False, dropout, True, False, [], None)[0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_rnn", kernel, "CPU")
        runs = [capture(step, torch.ones(2), dropout, rules="cpu", autocast=False) for dropout in (0.0, 0.5)]
    assert ["cuDNN keeps" in " ".join(run.notes()) for run in runs] == [False, True]


def test_a_cuda_graph_replay_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", stock := lambda graph: None)

    def step(x, replays):
        for _ in range(replays):
            torch.cuda.CUDAGraph.replay(None)
        return x + 1

    assert "CUDA graph" not in " ".join(capture(step, ONE, 0, rules="cpu").notes())
    run = capture(step, ONE, 2, rules="cpu")
    assert any("CUDA graph 2 times" in note and "not undone" in note for note in run.notes())
    assert any("CUDA graphs" in sentence for sentence in run.diagnose().unchecked)
    assert torch.cuda.CUDAGraph.replay is stock


@pytest.mark.parametrize("kernel", [torch._softmax, torch._log_softmax])
def test_softmax_takes_float16_and_gives_float32(kernel):
    def step(x, half_to_float):
        result = kernel(x if half_to_float else x.float(), 0, half_to_float)
        return result, torch.autograd.grad(result[0], x, retain_graph=True)[0]

    x = torch.randn(8).half().requires_grad_()
    run = ax.capture(step, (x, True), rules="cuda", autocast=False, loss=lambda results: results[0].sum())
    torch.testing.assert_close(run.output, step(x, False), rtol=0, atol=0)


def test_the_gradient_of_an_embedding_is_summed_in_float32():
    table, ids = torch.nn.Embedding(1, 4).bfloat16(), torch.zeros(4096, dtype=torch.long)

    def gradient():
        return torch.autograd.grad(table(ids).sum(), table.weight)[0]

    assert gradient().max() < 4096
    assert (ax.capture(gradient, autocast=False, rules="cuda").output == 4096).all()
