"""Our rounding against torchao's, bit for bit."""

import math

import pytest
import torch
import torch.nn.functional as F
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import LinearMMConfig
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from ampexplore.formats.rounding import rounded
from ampexplore.model.plan import SCALED_FORMATS

each_format = pytest.mark.parametrize("format", SCALED_FORMATS)


def by_torchao(x, format, is_gradient=False):
    if format == "fp8":
        dtype = torch.float8_e5m2 if is_gradient else torch.float8_e4m3fn
        return hp_tensor_to_float8_dynamic(x, dtype, LinearMMConfig()).to_original_precision()
    if format == "fp8-rowwise":
        rowwise = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
        return hp_tensor_to_float8_dynamic(
            x, torch.float8_e4m3fn, LinearMMConfig(), round_scales_to_power_of_2=True, **rowwise
        ).to_original_precision()
    padded = F.pad(x, (0, -x.shape[1] % 32))  # torchao refuses a size that its blocks do not divide.
    if format == "nvfp4":
        narrow = NVFP4Tensor.to_nvfp4(padded, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    else:
        dtype = torch.float8_e4m3fn if format == "mxfp8" else torch.float4_e2m1fn_x2
        narrow = MXTensor.to_mx(padded, dtype, 32, ScaleCalculationMode.RCEIL)
    return narrow.dequantize(torch.float32)[:, : x.shape[1]]


def matrix(seed):
    """Of any size and magnitude, with a spread that reaches the formats' subnormals, and some exact ties."""
    torch.manual_seed(seed)
    shape = int(torch.randint(1, 9, ())), int(torch.randint(1, 100, ()))
    x = torch.randn(shape) * (torch.randn(shape) * (seed % 4) * 2).exp() * 10.0 ** int(torch.randint(-8, 9, ()))
    x = x.bfloat16().float() if seed % 3 else x
    x[torch.rand(shape) < 0.1] = 0
    x[torch.rand(shape) < 0.05] = 1e-41
    x[0, 0] = x[0, 0] if abs(x[0, 0]) > 1e-20 else 1.0
    return x


@each_format
def test_the_rounding_is_torchaos(format):
    for seed in range(150):
        x, is_gradient = matrix(seed), seed % 5 == 0
        assert torch.equal(rounded(x, format, is_gradient).values, by_torchao(x, format, is_gradient)), seed


@each_format
def test_rows_of_zeros_and_of_subnormals(format):
    x = torch.randn(3, 64)
    x[1], x[2] = 0, torch.rand(64) * 1e-39
    assert torch.equal(rounded(x, format).values, by_torchao(x, format))


@each_format
@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
def test_inf_and_nan_spoil_what_they_spoil_in_torchao(format, special):
    x = torch.randn(4, 70)
    x[1, 40] = special
    torch.testing.assert_close(rounded(x, format).values, by_torchao(x, format), rtol=0, atol=0, equal_nan=True)


@each_format
def test_zeros_stay_zeros_and_nothing_stays_nothing(format):
    assert rounded(torch.zeros(2, 32), format).values.count_nonzero() == 0
    assert rounded(torch.zeros(0, 32), format).values.shape == (0, 32)
