"""Code that itself uses float8 and the block formats."""

import copy

import pytest
import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.quantization import quantize_
from torchao.quantization.quantize_.common import KernelPreference

import ampexplore as ax

E4M3 = torch.float8_e4m3fn


def distance(got, exact):
    return ((got.float() - exact).norm() / exact.norm()).item()


def alarms(findings):
    return [finding.check for finding in findings if finding.severity != "note"]


@pytest.mark.parametrize(("scale", "checks"), [(2000, ["float8-saturation"]), (1e-3, ["float8-flush"]), (50, [])])
def test_a_cast_is_a_finding_where_it_does_harm(scale, checks, either_path):
    x, weight = torch.randn(32, 64), torch.randn(64, 64)

    def product(x):
        return ((x * scale).clamp(-448, 448).to(E4M3).float() / scale) @ weight

    assert alarms(ax.capture(product, x, autocast=False, mode="no_grad").diagnose(compiled=False)) == checks


def test_the_reference_undoes_scaled_mm():
    x, weight = torch.randn(32, 64), torch.randn(48, 64)

    def product(x):
        scales = [t.abs().max() / 448 for t in (x, weight)]
        left, right = (x / scales[0]).to(E4M3), (weight / scales[1]).to(E4M3)
        return torch._scaled_mm(left, right.T, *scales, out_dtype=torch.bfloat16)

    run = ax.capture(product, x, autocast=False, mode="no_grad")
    assert run.accuracy().attrs["rel_error"] == pytest.approx(distance(product(x), x @ weight.T), rel=0.01)
    assert "float8_e4m3fn" in str(run.table().set_index("call").loc["_scaled_mm"].to_dict())
    assert alarms(run.diagnose(compiled=False)) == []


@pytest.mark.parametrize("rules", ["cpu", "cuda"])
def test_a_model_that_torchao_trains_in_float8(rules):
    model, x = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16)), torch.randn(16, 64)
    converted = convert_to_float8_training(copy.deepcopy(model), config=Float8LinearConfig(emulate=True))
    run = ax.capture(converted, x, dtype="bf16", rules=rules)
    assert run.accuracy().attrs["rel_error"] == pytest.approx(distance(run.output, model(x)), rel=0.01)
    assert alarms(run.diagnose(compiled=False)) == []


def test_what_the_reference_cannot_undo_is_said():
    model, x = nn.Sequential(nn.Linear(64, 32)).bfloat16(), torch.randn(16, 64).bfloat16()
    quantize_(model, MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED))
    run = ax.capture(model, x, autocast=False, mode="no_grad")
    with torch.no_grad():
        assert torch.equal(run.output, model(x))
    assert any("block formats" in note for note in run.accuracy().attrs["notes"])
    assert alarms(run.diagnose(compiled=False)) == []


def test_weights_in_few_bits_are_a_limit_of_the_reference():
    model = nn.Module()
    model.register_buffer("stored", torch.randn(64, 64).to(E4M3))
    run = ax.capture(lambda x: x @ model.stored.float(), torch.randn(4, 64), dtype="bf16", mode="no_grad")
    assert any("stored in few bits" in note for note in run.accuracy().attrs["notes"])
