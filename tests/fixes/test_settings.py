"""Where the cure is a setting, it is run, and given in the terms of the code that makes it."""

import runpy
import textwrap

import pytest
import torch
import transformers
from helpers import all_same_bits
from outcomes import cure_of
from torch import nn

import ampexplore as ax
from ampexplore.model.setting import Setting

pytestmark = pytest.mark.filterwarnings("ignore")


def installed(source, tmp_path):
    """The names of a file that gets no patch, as it is in a package."""
    file = tmp_path / "site-packages" / "package.py"
    file.parent.mkdir()
    file.write_text("import torch\n" + textwrap.dedent(source))
    return runpy.run_path(str(file))


def test_an_overflow_in_a_pretrained_model_is_cured_by_its_dtype(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.arange(8)[None]
    for weight in model.model.layers[0].mlp.parameters():
        weight.data *= 2000
    model.save_pretrained(tmp_path)
    load = transformers.LlamaForCausalLM.from_pretrained
    run = ax.capture(load(tmp_path, dtype=torch.float16), ids, autocast=False, mode="no_grad")
    finding = run.diagnose()[0]
    assert "pass `dtype=torch.bfloat16` to `LlamaForCausalLM.from_pretrained`" in finding.fix
    cure = cure_of(run)
    assert cure.setting.kind == "bfloat16" and cure.trial.sound
    assert finding.confirmed and finding.patch is None
    assert load(tmp_path, dtype=torch.bfloat16)(ids).logits.isfinite().all()
    assert ax.load(run.save(tmp_path / "run.ampx")).findings[0] == finding


def test_bfloat16_is_not_offered_where_it_ruins_the_result(tmp_path):
    names = installed("variance = lambda h: (h * h).mean(-1) - h.mean(-1) ** 2", tmp_path)
    layer = nn.Linear(64, 64).half()
    nn.init.constant_(layer.bias, 300)
    x = torch.randn(16, 64).half() * 20
    run = ax.capture(lambda x: names["variance"](layer(x)), x, autocast=False, mode="no_grad")
    assert cure_of(run).setting == Setting("weights in float32", "float16", ["x"])
    assert run.findings[0].confirmed


def test_only_what_is_trained_is_stored_in_float32_and_nothing_is_left_changed():
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 1)).half()
    optimizer, scaler = torch.optim.SGD(model[1].parameters(), 0.1), torch.amp.GradScaler("cpu", init_scale=8.0)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}

    def step(x):
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return loss.detach()

    x = torch.randn(4, 8)
    run = ax.capture(step, x, autocast=False)
    cure = cure_of(run)
    assert cure.setting == Setting("updated in float32", tensors=["1.bias", "1.weight"]) and cure.trial.sound
    assert run.findings[0].confirmed
    assert all_same_bits(model.state_dict(), before)
    model[1].float()
    assert step(x).isfinite()


def test_a_half_model_is_told_to_get_half_inputs():
    model = nn.Sequential(nn.Conv1d(4, 4, 3)).half()
    finding = ax.capture(model, torch.randn(1, 4, 8), autocast=False, mode="no_grad").diagnose()[0]
    assert finding.fix.startswith("Convert the inputs to float16") and "runs through" in finding.confirmed
    assert "region" not in finding.message


def test_anomaly_mode_that_was_turned_on_elsewhere():
    model, scaler = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return loss.detach()

    with torch.autograd.set_detect_anomaly(True):
        run = ax.capture(step, torch.randn(4, 8), autocast=False)
        assert cure_of(run).setting == Setting("no anomaly detection")
    assert run.findings[0].check == "anomaly-mode-with-scaler" and run.findings[0].confirmed


def test_a_scaler_with_no_gradients_is_not_blamed_on_its_order():
    model, other, scaler = nn.Linear(8, 1), nn.Linear(8, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(other.parameters(), 0.1)

    def step(x):
        scaler.scale(model(x).mean()).backward()
        scaler.step(optimizer)

    finding = ax.capture(step, torch.randn(4, 8), autocast=False).diagnose()[0]
    assert "None of that optimizer's parameters has a gradient" in finding.message and "order" not in finding.fix


def test_no_cause_is_given_for_the_inside_of_a_kernel():
    @torch.library.custom_op("settings::rms", mutates_args=())
    def rms(x: torch.Tensor) -> torch.Tensor:
        a = x.numpy()
        return torch.from_numpy((a / (a * a).astype("float32").mean(-1, keepdims=True) ** 0.5).astype(a.dtype))

    rms.register_autocast("cuda", torch.float16)
    run = ax.capture(lambda x: rms(x), torch.randn(4, 48) * 200, dtype="float16", rules="cuda", mode="no_grad")
    message = run.diagnose()[0].message
    assert "gives float16 zeros" in message and "cannot be seen" in message and "apart" not in message
