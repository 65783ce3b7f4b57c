"""The user's own autograd Functions and library ops."""

import math

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from helpers import line_of, listing, load_case, one, rows

import ampexplore as ax
from ampexplore.runtime.autocast.cast_lists import OWN_RULE


class Exp(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


exp = Exp.apply  # Bound before any capture, as libraries do.


def test_a_function_is_a_named_group():
    x = torch.randn(3).bfloat16().requires_grad_()
    table = ax.capture(lambda x: exp(x).sum(), x).table()
    assert_expected_inline(
        listing(table, "phase", "group", "op", "kind", "in_dtypes", "out_dtypes", "reason"),
        """\
forward Exp aten._to_copy.default cast bfloat16 float32 custom_fwd
forward Exp aten.exp.default op float32 float32 -
forward Exp Exp.forward group bfloat16 float32 -
forward - aten.sum.default op float32 float32 -
backward - aten.ones_like.default op float32 float32 -
backward Exp aten.mul.Tensor op float32,float32 float32 -
backward Exp Exp.backward group float32 float32 -
backward - aten._to_copy.default cast float32 bfloat16 autograd""",
    )
    product = one(table, op="aten.mul.Tensor")
    assert product.line == line_of(Exp, "g * ctx")
    assert product.forward_id == one(table, op="Exp.forward").id


@pytest.mark.parametrize("stage", ["dynamo", "aot_forward", "aot_inference"])
def test_custom_fwds_cast_in_compiled_stages(stage):
    run = ax.capture(Exp, torch.randn(3).bfloat16().requires_grad_())
    assert one(run.table(stage), reason="custom_fwd").out_dtypes == ("float32",)


def test_a_functions_subgraphs_are_in_the_dynamo_stage():
    case = load_case("undecorated_function")
    table = ax.capture(*case.build(), **case.SETTINGS).table("dynamo")
    boundary = one(table, op="higher_order.autograd_function_apply")
    assert boundary.call == "Project"
    assert one(table, call="matmul", phase="forward").group == "Project"
    backward = rows(table, call="matmul", phase="backward")
    assert [row.forward_id for row in backward] == [boundary.id] * 2
    assert backward[0].line == line_of(case.Project, "g @ w.T")


def write_with_numpy(allocate):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = allocate(x, dtype=torch.float16)
            np.multiply(x.detach().numpy(), 4, out=out.numpy(), casting="unsafe")
            return out

        @staticmethod
        def backward(ctx, g):
            return torch.from_numpy(g.numpy().astype(np.float32) * 4)

    return Kernel


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like])
def test_an_unseen_kernel_is_an_opaque_node(allocate):
    kernel = write_with_numpy(allocate)
    x = torch.tensor([1.0, -2.0, math.inf], requires_grad=True)
    table = ax.capture(lambda x: kernel.apply(x).relu().sum(), x).table()
    forward, backward = rows(table, kind="opaque")
    assert (forward.call, forward.in_dtypes, forward.out_dtypes) == ("Kernel", ("float32",), ("float16",))
    assert (forward.max_abs, forward.nonfinite, forward.reason) == (8, 1, "internal")
    assert one(table, op="aten.relu.default").inputs == (forward.id,)
    assert (backward.phase, backward.max_abs, backward.forward_id) == ("backward", 4, forward.id)


def test_a_tensor_with_no_elements_is_no_sign_of_an_unseen_kernel():
    class Append(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.cat([torch.empty(0), x]), torch.empty(0)

    assert one(ax.capture(Append, torch.ones(2)).table(), op="Append.forward").kind == "group"


def test_a_write_by_address_is_found_from_the_values():
    """As a C++ extension does it: Python never sees the address being taken."""

    class Extension(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = torch.zeros_like(x)
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                out.fill_(7)
            return out

    assert one(ax.capture(Extension, torch.ones(2)).table(), kind="opaque").max_abs == 7


def test_a_numpy_write_outside_any_function():
    def fn(x):
        out = torch.zeros_like(x)
        out.numpy()[:] = 5
        return out + x

    table = ax.capture(fn, torch.ones(2)).table()
    write = one(table, kind="opaque")
    assert (write.max_abs, write.line) == (5, line_of(fn, "numpy"))
    assert one(table, op="aten.add.Tensor").inputs == (write.id,)


@torch.library.custom_op("ampexplore_tests::project", mutates_args=())
def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", enabled=False):
        square = w @ w
    return x @ square


project.register_fake(lambda x, w: x @ w)
project.register_autograd(lambda ctx, g: (g.float() * 2, None))


@pytest.mark.parametrize("mode", ["train", "no_grad", "inference"])
def test_a_library_op_is_a_group_whose_body_keeps_its_autocast(mode):
    x, w = torch.randn(2, 2, requires_grad=True), torch.randn(2, 2)
    run = ax.capture(project, (x, w), mode=mode)
    with torch.autocast("cpu"):
        assert torch.equal(run.output, project(x, w))
    table = run.table()
    inside = rows(table, op="aten.mm.default", group="ampexplore_tests.project")
    assert [(row.out_dtypes, row.autocast) for row in inside] == [
        (("float32",), None),
        (("bfloat16",), "bfloat16"),
    ]
    boundary = one(table, op="ampexplore_tests.project.default")
    assert (boundary.kind, boundary.out_dtypes) == ("group", ("bfloat16",))
    if mode == "train":
        assert one(table, op="aten.mul.Tensor").forward_id == boundary.id
        assert one(run.table("aot_forward"), op=boundary.op).eager_id == boundary.id


@torch.library.custom_op("ampexplore_tests::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.numpy()))


torch.library.register_autocast("ampexplore_tests::sine", "cpu", torch.float32)


def test_a_library_op_with_its_own_autocast_rule_and_a_numpy_kernel():
    run = ax.capture(sine, torch.ones(2).bfloat16())
    (cast,) = (node for node in run._captured.recording.stages["eager"].nodes if node.reason == "autocast")
    assert (cast.listed, cast.policy) == ("ampexplore_tests.sine.default", OWN_RULE)
    assert one(run.table(), kind="opaque").max_abs == pytest.approx(math.sin(1))
