"""The float32 run beside kernels that refuse it, code that asserts a dtype, `torch.func`, and writes by address."""

import ctypes
import math

import numpy
import pytest
import torch
from fake_kernels import HALVES, Doubling, Gate, Tripling, per_sample_gradients, require_half, store
from outcomes import diagnosis_of, repaired
from torch import nn

import ampexplore as ax


class DoublingWithHalfBackward(Doubling):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def as_half(tensor):
    """What a kernel sees through a `__half*`."""
    return numpy.frombuffer((ctypes.c_char * (2 * tensor.numel())).from_address(tensor.data_ptr()), "float16")


class Unchecked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.half().contiguous()
        out = torch.empty_like(x)
        with numpy.errstate(all="ignore"):
            as_half(out)[:] = as_half(x) * 2
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def by_bits(x):
    """One more in the exponent."""
    return (x.detach().view(torch.int16) + 1024).view(torch.float16) + (x - x.detach()) * 2


@torch.library.custom_op("real_kernels::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    require_half(x)
    return x * 2


doubled.register_autograd(lambda ctx, gradient: doubled(gradient))


@torch.library.custom_op("real_kernels::double_into", mutates_args=["out"])
def double_into(x: torch.Tensor, out: torch.Tensor) -> None:
    require_half(x)
    require_half(out)
    store(out, x * 2)


def through_out_argument(x):
    out = torch.empty_like(x)
    double_into(x.detach(), out)
    return out + (x - x.detach()) * 2


def with_asserts(x):
    assert x.dtype in HALVES
    y = x + x
    assert y.element_size() == 2, "the kernel reads two bytes at a time"
    return y


def with_assert_before_the_function(x):
    assert x.dtype in HALVES
    return Doubling.apply(x)


class Extension(nn.Module):
    """It hands its kernel an address, with no Function around it."""

    def forward(self, x):
        assert x.dtype in HALVES
        out = x.detach().clone()
        ctypes.memmove(out.data_ptr(), (twice := out * 2).data_ptr(), 2 * twice.numel())
        x.data_ptr()
        return out + (x - x.detach()) * 2


# Each doubles its input, with the name under which its rounding goes unmeasured.
KERNELS = {
    "function": (Doubling.apply, "Doubling"),
    "backward_only": (DoublingWithHalfBackward.apply, "DoublingWithHalfBackward"),
    "custom_op": (doubled, "real_kernels.doubled"),
    "out_argument": (through_out_argument, "real_kernels.double_into"),
    "unchecked": (Unchecked.apply, "Unchecked"),
    "bits": (by_bits, "view"),
    "asserts": (with_asserts, None),
    "assert_and_function": (with_assert_before_the_function, "Doubling"),
    "extension": (Extension(), "Extension"),
}


class Net(nn.Module):
    def __init__(self, kernel, middle=torch.tanh):
        super().__init__()
        self.first, self.last, self.kernel, self.middle = nn.Linear(48, 48), nn.Linear(48, 24), kernel, middle

    def forward(self, x):
        hidden = torch.sigmoid(self.first(x)).square().add(0.5).sqrt()
        return self.last(self.middle(self.kernel(hidden)))


def cancels(h):
    return (h + 2000) - 2000


def overflows(h):
    return (h * 300).square() / 1e5


def captured(kernel, middle=torch.tanh, weights=torch.float32):
    model, x = Net(kernel, middle).to(weights), torch.randn(32, 48).to(weights)
    return ax.capture(model, x, dtype="float16", autocast=weights is torch.float32), model, x


def relative(value, wanted):
    return float((value.double() - wanted.double()).norm() / wanted.double().norm())


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", KERNELS)
def test_the_reference_is_plain_float32_but_for_the_kernel(name, weights):
    kernel, unmeasured = KERNELS[name]
    run, model, x = captured(kernel, weights=weights)
    found, error = run.diagnose(), run.accuracy().attrs["rel_error"]
    assert found.complete and all(finding.severity == "note" for finding in found)
    said = [sentence for sentence in found.unchecked if "refuses float32" in sentence]
    assert [sentence.rpartition(" ")[2] for sentence in said] == ([f"{unmeasured}."] if unmeasured else [])
    plain = Net(lambda h: 2 * (h.half().float() if unmeasured else h))
    plain.load_state_dict(model.state_dict())
    assert error == pytest.approx(relative(run.output, plain(x.float()).detach()), rel=0.02)


@pytest.mark.parametrize("name", KERNELS)
def test_lost_digits_are_found_beside_it(name):
    found = captured(KERNELS[name][0], cancels)[0].diagnose()
    assert [f.line for f in found if f.severity == "error"] == [cancels.__code__.co_firstlineno + 1]


def test_lost_digits_before_it_keep_their_share():
    table = ax.capture(Net(lambda h: Doubling.apply(cancels(h))), torch.randn(32, 48), dtype="float16").accuracy()
    assert table.line.iloc[0] == cancels.__code__.co_firstlineno + 1 and table.share.iloc[0] > 0.9
    assert math.isnan(table.query("call == 'Doubling'").share.item())


@pytest.mark.parametrize("name", ["function", "custom_op", "asserts"])
def test_an_overflow_is_repaired_beside_it(name):
    run, model, x = captured(KERNELS[name][0], overflows)
    fix = run.repair()
    with fix.apply(), torch.autocast("cpu", torch.float16):
        assert fix.ok and model(x).isfinite().all()
    assert not run.output.isfinite().all()


def test_compare_and_plan_get_past_it():
    run, model, x = captured(Doubling.apply)
    assert ax.compare(run, ax.capture(model, x, dtype="bfloat16")).verdict == "rounding"
    assert "Doubling" in " ".join(captured(Doubling.apply)[0].what_if("fp8").notes)


def insists(x):
    """No concession reaches this: it is in no module, and asks in a way that is not followed."""
    if "Half" not in x.type():
        raise TypeError("not this one")
    return x


def test_a_reference_that_cannot_run_clears_nothing():
    x = torch.randn(8, 8).half()
    healthy = ax.capture(lambda x: insists(x) * 2, x, autocast=False, mode="no_grad")
    found = healthy.diagnose()
    assert not found.complete and str(found).startswith("Incomplete") and "not this one" in str(found)
    with pytest.raises(AssertionError, match="Incomplete"):
        ax.assert_clean(healthy)
    ax.assert_clean(healthy, ignore="incomplete")
    fix, result = repaired(ax.capture(lambda x: overflows(insists(x)), x, autocast=False, mode="no_grad"))
    assert not fix.ok and result.ending == "no reference"


def test_only_the_same_exception_clears_precision():
    def raises_late(x):
        if not overflows(insists(x)).isfinite().all():
            raise ValueError("diverged")

    def always_raises(x):
        raise ValueError("bad batch")

    x = torch.randn(8, 8).half()
    for fn, is_cleared in ((raises_late, False), (always_raises, True)):
        run = ax.capture(fn, x, autocast=False, mode="no_grad")
        assert ("nothing to do with precision" in " ".join(str(run.diagnose()).split())) == is_cleared
        headline = "precision is not the cause" if is_cleared else "precision is not ruled out"
        assert headline in run.repair().notes[0]


def test_an_overflow_at_a_kernels_door_does_not_clear_precision():
    run = ax.capture(Net(lambda h: Doubling.apply(h * 1e5), lambda h: h), torch.randn(8, 48), dtype="float16")
    assert diagnosis_of(run).has_partial_reference
    _, result = repaired(run)
    assert result.ending != "float32 is bad"


def squared_by_numpy(x):
    with numpy.errstate(over="ignore"):
        return torch.from_numpy(x.numpy().astype("float16") ** 2).to(x.dtype) / 1e4


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return squared_by_numpy(x)


@torch.library.custom_op("real_kernels::squared", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    return (x.half() * x.half()).to(x.dtype) / 1e4


@pytest.mark.parametrize("kernel", [Square.apply, squared, squared_by_numpy])
def test_an_overflow_out_of_sight_does_not_clear_precision(kernel):
    run = ax.capture(lambda x: kernel(x), torch.full((4, 8), 500.0).half(), autocast=False, mode="no_grad")
    assert "more precision alone will not" not in " ".join(str(run.diagnose()).split())
    _, result = repaired(run)
    assert result.ending == "no reference"


TRANSFORMS = {
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "nested_vmap": lambda layer, x: torch.vmap(torch.vmap(layer))(x.view(2, -1, 16)),
    "grad": lambda layer, x: torch.func.grad(lambda x: layer(x).sin().sum())(x),
    "jacrev": lambda layer, x: torch.func.jacrev(lambda row: layer(row).tanh())(x[0]),
    "jvp": lambda layer, x: torch.func.jvp(lambda x: layer(x).tanh(), (x,), (x.flip(0),))[1],
    "per_sample_gradients": per_sample_gradients,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_reference_goes_through_torch_func(name):
    layer, x = nn.Linear(16, 16).bfloat16(), torch.randn(8, 16).bfloat16()
    run = ax.capture(TRANSFORMS[name], (layer, x), autocast=False)
    error, found = run.accuracy().attrs["rel_error"], run.diagnose()
    assert error == pytest.approx(relative(run.output, TRANSFORMS[name](layer.float(), x.float()).detach()), rel=1e-3)
    assert found.complete and not any("half" in sentence for sentence in found.unchecked)


def test_kernels_that_overwrite_their_inputs_give_the_shares_of_plain_ops():
    gate, up, x = nn.Linear(32, 32), nn.Linear(32, 32), torch.randn(64, 32)

    def shares(multiply, triple):
        run = ax.capture(lambda x: multiply(gate(x), triple(up(x))), x, dtype="bfloat16")
        table = run.accuracy()
        assert table.attrs["share_sum"] == pytest.approx(1, abs=0.02)
        return sorted(table.share), sorted(table.local_error)

    for ours, plain in zip(shares(Gate.apply, Tripling.apply), shares(torch.mul, lambda h: h * 3), strict=True):
        assert ours == pytest.approx(plain, rel=1e-3)
