"""Custom ops whose only kernel is for CUDA, and is written in Python, run under imitation."""

import pytest
import torch

import ampexplore as ax
from ampexplore.runtime.emulation import emulating

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="about machines with no GPU")


@pytest.fixture
def library():
    with torch.library._scoped_library("for_cuda", "FRAGMENT") as library:
        yield library


@torch.library.custom_op("only_cuda::scaled_product", mutates_args=(), device_types="cuda")
def scaled_product(a: torch.Tensor, b: torch.Tensor, *, scale: float = 1.0) -> torch.Tensor:
    result = torch.empty(a.shape, dtype=a.dtype, device="cuda")
    return result.copy_(a * b * scale)


def keep_operands(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(*inputs)
    ctx.options = keyword_only_inputs


scaled_product.register_fake(lambda a, b, scale=1.0: torch.empty_like(a))
scaled_product.register_autocast("cuda", torch.bfloat16)
scaled_product.register_autograd(
    lambda ctx, grad: tuple(scaled_product(grad, other, **ctx.options) for other in reversed(ctx.saved_tensors)),
    setup_context=keep_operands,
)


def test_with_autograd_and_autocast_in_every_analysis():
    def step(a, b):
        product = scaled_product(a, b, scale=2.0)
        return product, torch.autograd.grad(product.sum(), a, retain_graph=True)[0]

    a, b = torch.randn(2, 8).requires_grad_(), torch.randn(2, 8)
    run = ax.capture(step, (a, b), rules="cuda", dtype="float16", loss=lambda results: results[0].float().sum())
    assert run.exception is None, run.exception
    assert torch.equal(run.output[0], a.bfloat16() * b.bfloat16() * 2)
    assert torch.equal(run.output[1], b.bfloat16().float() * 2)
    assert set(run.table().query("op == 'only_cuda.scaled_product.default'").phase) == {"forward", "backward"}
    assert [finding for finding in run.diagnose() if finding.severity != "note"] == []


def test_in_the_compiled_stages():
    x = torch.randn(4, requires_grad=True)
    table = ax.capture(lambda x: scaled_product(x, x), x, rules="cuda").table("aot_forward")
    assert list(table.query("op == 'only_cuda.scaled_product.default'").out_dtypes) == [("bfloat16",)]


def test_an_op_that_the_code_defines_and_that_writes_its_operand(library):
    def step(x):
        library.define("double_.both(Tensor(a!) x, Tensor(b!)[] more) -> ()")
        torch.library.impl(
            "for_cuda::double_.both", "cuda", lambda x, more: torch._foreach_mul_([x, *more], 2) and None, lib=library
        )
        first, second = x + 0, x + 1
        torch.ops.for_cuda.double_.both(first, [second])
        return first.tolist(), second.tolist()

    run = ax.capture(step, torch.ones(2), rules="cuda", mode="no_grad")
    assert (run.exception, run.output) == (None, ([2, 2], [4, 4]))


def test_a_kernel_for_the_cpu_comes_first_and_nothing_is_left_behind(library):
    library.define("which(Tensor x) -> str")
    torch.library.register_kernel("for_cuda::which", "cuda", lambda x: "cuda", lib=library)
    x = torch.ones(1)
    with emulating("cuda"):
        assert torch.ops.for_cuda.which(x) == "cuda"
    with pytest.raises(NotImplementedError, match="only available for these backends"):
        torch.ops.for_cuda.which(x)
    with emulating("cuda"):
        library.impl("which", lambda x: "cpu", "CPU")
        assert torch.ops.for_cuda.which(x) == "cpu"


def test_an_op_with_no_kernel_in_python_is_said_to_lack_one(library):
    library.define("missing(Tensor x) -> Tensor")
    run = ax.capture(lambda x: torch.ops.for_cuda.missing(x), torch.ones(1), rules="cuda", mode="no_grad")
    assert isinstance(run.exception, NotImplementedError)
    assert any("a kernel that the CPU lacks" in note for note in run.notes())
