"""`preserve` and `override`, with real AOTAutograd backends."""

import copy
import os

import pytest
import torch
from helpers import one, rows
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental import proxy_tensor
from torch.nn import functional as F

import ampexplore as ax

aten = torch.ops.aten
MODES = {"train": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
WHOLE, CUSTOM = "aten.instance_norm.default", "ampexplore_tests.norm.default"


@torch.library.custom_op("ampexplore_tests::norm", mutates_args=())
def custom_norm(x: torch.Tensor, eps: float) -> torch.Tensor:
    return F.instance_norm(x, eps=eps)


def _differentiate(ctx, gradient):
    with torch.enable_grad():  # As authors do: through the very op that is overridden.
        x = ctx.saved_tensors[0].detach().requires_grad_()
        return *torch.autograd.grad(F.instance_norm(x, eps=ctx.eps), x, gradient), None


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.eps = inputs[1]


custom_norm.register_fake(lambda x, eps: torch.empty_like(x))
custom_norm.register_autograd(_differentiate, setup_context=_keep)


def to_custom(x, weight, bias, mean, var, use_input_stats, momentum, eps, cudnn_enabled):
    return custom_norm(x, eps) * weight[:, None, None] + bias[:, None, None]


def norm_net():
    return nn.Sequential(nn.Conv2d(2, 3, 1), nn.InstanceNorm2d(3, affine=True), nn.Tanh()), torch.randn(2, 2, 4, 4)


class Backend:
    """Lists the ops that each of its compilers is given. `context` is entered inside the backend function."""

    def __init__(self, context=None, **options):
        self.ops, self.context, self.options = {"forward": [], "backward": [], "inference": []}, context, options

    def __call__(self, module, inputs):
        def compiler(name):
            def compile_graph(graph, _):
                self.ops[name] += [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
                return make_boxed_func(graph.forward)

            return compile_graph

        lower = aot_autograd(
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            **self.options,
        )
        if self.context is None:
            return lower(module, inputs)
        with self.context():
            return lower(module, inputs)

    @property
    def first(self):
        return self.ops["forward"] + self.ops["inference"]

    def run(self, fn, *args, dynamic=False):
        torch._dynamo.reset()
        return torch.compile(fn, backend=self, dynamic=dynamic, fullgraph=True)(*args)


def gradients(output, leaves):
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape)
    return torch.autograd.grad((output * weights).sum(), list(leaves))


def dispatcher():
    ops = (aten.instance_norm.default, aten.matmul.default, aten.gelu.default)
    tables = [(dict(op.py_kernels), dict(op.python_key_table), "decompose" in vars(op)) for op in ops]
    settings = torch._functorch.config.enable_autograd_cache, torch._inductor.config.fx_graph_cache
    dumps = [torch._C._dispatch_dump(op.name()) for op in ops]
    return tables, dumps, settings, FunctionalTensorMode.__torch_dispatch__, proxy_tensor.maybe_handle_decomp


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("context", "kept"),
    [(lambda: ax.preserve(aten.instance_norm), WHOLE), (lambda: ax.override(aten.instance_norm, to_custom), CUSTOM)],
)
def test_the_op_reaches_the_backend_and_the_numbers_are_eagers(mode, context, kept):
    model, x = norm_net()
    stock, inside, around = Backend(), Backend(context), Backend()
    with MODES[mode]():
        expected = model(x)
        outputs = [inside.run(model, x)]
        with context():
            outputs.append(around.run(model, x))
        stock.run(model, x)
    assert any("batch_norm" in op for op in stock.first)
    for backend, output in zip((inside, around), outputs, strict=True):
        assert backend.first.count(kept) == 1
        assert not any("batch_norm" in op for op in backend.first)
        torch.testing.assert_close(output, expected)
        if mode == "train":
            wanted = gradients(model(x), model.parameters())
            torch.testing.assert_close(gradients(output, model.parameters()), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_one_device_is_overridden_and_another_is_not(mode):
    model, x = norm_net()
    on_cpu, on_meta = Backend(), Backend()
    with MODES[mode](), ax.override(aten.instance_norm, to_custom, device="meta"):
        torch.testing.assert_close(on_cpu.run(model, x), model(x))
        on_meta.run(copy.deepcopy(model).to("meta"), x.to("meta"))
    assert CUSTOM in on_meta.first
    assert CUSTOM not in on_cpu.first
    assert any("batch_norm" in op for op in on_cpu.first)


PROGRAMS = {
    "layer_norm": (lambda x, w: F.layer_norm(x, (4,), w[0], None), aten.layer_norm),
    "linear": (lambda x, w: F.linear(x, w), aten.linear),
    "matmul, which has a decomposition in Python": (lambda x, w: x @ w, aten.matmul),
    "einsum, a list of tensors": (lambda x, w: torch.einsum("bij,kj->bik", x, w), aten.einsum),
    "attention": (lambda x, w: F.scaled_dot_product_attention(x[None], x[None], (x @ w)[None]),
                  aten.scaled_dot_product_attention),
    "interpolate": (lambda x, w: F.interpolate((x @ w)[None], scale_factor=2), aten.upsample_nearest2d),
    "cross_entropy": (lambda x, w: F.cross_entropy(x[0] @ w, torch.arange(3)), aten.cross_entropy_loss),
    "var_mean, two results": (lambda x, w: torch.ops.aten.var_mean.default(x @ w, True)[0], aten.var_mean.default),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("autocast", [False, True])
def test_other_composites_keep_eagers_dtypes_and_gradients(name, autocast):
    fn, op = PROGRAMS[name]
    leaves = torch.randn(2, 3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    backend = Backend(partition_fn=min_cut_rematerialization_partition if autocast else default_partition)
    with torch.autocast("cpu", enabled=autocast), ax.preserve(op):
        output, expected = backend.run(fn, *leaves), fn(*leaves)
    assert sum(target.startswith(str(op)) for target in backend.first) == 1
    close = {"atol": 0.06, "rtol": 0.03} if autocast else {}
    torch.testing.assert_close(output, expected, **close)
    torch.testing.assert_close(gradients(output, leaves), gradients(expected, leaves), **close)


def test_dynamic_shapes():
    model, larger = nn.InstanceNorm1d(3, affine=True), torch.randn(5, 3, 6)
    backend = Backend(lambda: ax.preserve("instance_norm"))
    backend.run(model, torch.randn(2, 3, 4), dynamic=True)
    output = torch.compile(model, backend=backend, dynamic=True)(larger)
    assert backend.first.count(WHOLE) == 1
    wanted = gradients(model(larger), model.parameters())
    torch.testing.assert_close(gradients(output, model.parameters()), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_ops_that_are_not_composite_and_ops_inside_others(mode):
    x, w = torch.randn(2, 4, requires_grad=True), torch.randn(4, 4)
    backend = Backend(decompositions=torch._decomp.get_decompositions([aten.gelu, aten.silu]))
    with MODES[mode](), ax.preserve(aten.gelu), ax.override(aten.mm, lambda a, b: torch.mm(a, b).neg()):
        output = backend.run(lambda x: F.silu(F.gelu(F.linear(x, w))), x)
    torch.testing.assert_close(output, F.silu(F.gelu(-F.linear(x, w))))
    assert ("aten.gelu.default" in backend.first, "aten.silu.default" in backend.first) == (True, False)


@pytest.mark.parametrize("mode", MODES)
def test_autocast_applies_within_an_override(mode):
    with MODES[mode](), torch.autocast("cpu"), ax.override("aten::square", lambda x: x @ x):
        output = Backend().run(lambda x: x.square(), torch.ones(2, 2, requires_grad=True))
    assert (output.dtype, output.tolist()) == (torch.bfloat16, [[2, 2], [2, 2]])


def test_blocks_nest_and_restore_the_dispatcher_in_any_order():
    model, x = norm_net()
    before, backends = dispatcher(), [Backend() for _ in range(3)]

    def doubled(*args):
        return aten.instance_norm(*args) * 2

    with pytest.raises(KeyError), torch.no_grad(), ax.preserve(aten.instance_norm, aten.matmul, aten.gelu):
        with ax.override(aten.instance_norm, doubled, device="cpu"):
            assert torch.equal(model[1](model[0](x)), F.instance_norm(model[0](x)))  # Eager code is untouched.
            torch.testing.assert_close(backends[0].run(model[:2], x), model[:2](x) * 2)
        torch.testing.assert_close(backends[1].run(model, x), model(x))
        raise KeyError
    assert dispatcher() == before
    first, second = ax.preserve(aten.instance_norm), ax.preserve(aten.matmul)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    backends[2].run(model, x)
    second.__exit__(None, None, None)
    assert [WHOLE in backend.first for backend in backends] == [True, True, False]
    assert dispatcher() == before


def test_a_compiled_graph_keeps_what_it_was_compiled_with():
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: x.square(), backend="aot_eager")
    with ax.override(aten.square, lambda x: x * 0):
        assert compiled(torch.ones(1)) == 0
    assert compiled(torch.ones(1)) == 0


def test_nothing_goes_into_aot_autograds_disk_cache(tmp_path, monkeypatch):
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    lookups, stock = [], AOTAutogradCache.try_load
    monkeypatch.setattr(AOTAutogradCache, "try_load", lambda *a, **k: (lookups.append(1), stock(*a, **k))[1])

    def through_inductor():  # Its one op is a library call, so no C++ compiler is needed.
        torch._dynamo.reset()
        torch.compile(lambda x: x @ x)(torch.ones(2, 2))
        return [name for name in ("aotautograd", "fxgraph") if any(files for *_, files in os.walk(tmp_path / name))]

    with ax.override(aten.matmul, lambda a, b: torch.mm(b, a)):
        assert (through_inductor(), lookups) == ([], [])
    assert (through_inductor(), lookups) == (["aotautograd", "fxgraph"], [1])


def test_a_missing_derivative_is_named():
    @torch.library.custom_op("ampexplore_tests::forward_only", mutates_args=())
    def forward_only(x: torch.Tensor) -> torch.Tensor:
        return x * x

    forward_only.register_fake(torch.empty_like)
    with torch.library._scoped_library("ampexplore_tests", "FRAGMENT") as library:
        library.define("bare(Tensor x) -> Tensor")
        library.impl("bare", lambda x: x * x, "CompositeExplicitAutograd")
        bare, x = torch.ops.ampexplore_tests.bare, torch.full((2,), 3.0, requires_grad=True)

        class Wrapped(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), bare(x))[1])
            backward = staticmethod(lambda ctx, gradient: gradient * 2 * ctx.saved_tensors[0])

        for impl, said in [
            (forward_only, r"register_autograd\('ampexplore_tests::forward_only'"),
            (lambda x: bare(x) + x, r"calls ampexplore_tests::bare, which has no derivative"),
            (lambda x: x.detach() ** 2, "override of aten.square.default has no derivative"),
        ]:
            with ax.override(aten.square, impl):
                with pytest.raises(Exception, match=said):
                    Backend().run(lambda x: x.square(), x)
                with torch.no_grad():
                    assert Backend().run(lambda x: x.square(), x)[0] >= 9
        with ax.override(aten.square, Wrapped.apply):
            Backend().run(lambda x: x.square().sum(), x).backward()
    assert x.grad.tolist() == [6, 6]


def test_calls_that_cannot_be_kept_whole_say_why():
    x, tracking = torch.randn(2, 3, 4, requires_grad=True), nn.InstanceNorm1d(3, track_running_stats=True)
    with ax.preserve(aten.instance_norm, aten.dropout):
        with pytest.raises(Exception, match="updates running_mean and running_var"):
            Backend().run(tracking, x)
        with pytest.raises(Exception, match=r"no derivative of its own, and it draws random.*register_autograd"):
            Backend().run(lambda x: F.dropout(x, 0.5), x)
        backend = Backend()
        output = backend.run(lambda x: F.dropout(tracking(x), 0.5, training=False), x) if tracking.eval() else None
    assert WHOLE in backend.first
    torch.testing.assert_close(gradients(output, [x]), gradients(tracking(x), [x]))


@pytest.mark.parametrize(
    ("make", "error", "said"),
    [
        (lambda: ax.preserve(), TypeError, "at least one"),
        (lambda: ax.preserve(F.layer_norm), TypeError, "such as torch.ops.aten.layer_norm"),
        (lambda: ax.preserve("instanse_norm"), ValueError, "no operator 'instanse_norm'"),
        (lambda: ax.preserve(aten.reshape), ValueError, "returns a view"),
        (lambda: ax.override(aten.add_, abs), ValueError, "writes to an operand"),
        (lambda: ax.override(aten.gelu, None), TypeError, "impl must be callable"),
        (lambda: ax.override(aten.gelu, abs, device="gpu"), ValueError, "not a device type"),
        (lambda: ax.override(aten.gelu, abs, device="cuda:1"), ValueError, "pass 'cuda'"),
    ],
)
def test_bad_arguments(make, error, said):
    with pytest.raises(error, match=said):
        make()


@pytest.mark.parametrize(("impl", "said"), [(lambda: None, "does not fit"), (lambda x: None, "returned NoneType")])
def test_an_implementation_that_does_not_fit(impl, said):
    with ax.override(aten.square, impl), pytest.raises(Exception, match=said):
        Backend().run(lambda x: x.square(), torch.ones(2))


def test_around_capture_they_hold_for_stages_that_are_captured_later():
    model, x = norm_net()
    before = dispatcher()
    with ax.preserve(aten.instance_norm):
        run = ax.capture(model, x, rules="cuda")
    with ax.override(aten.instance_norm, to_custom, device="cpu"):
        replaced = ax.capture(model, x, mode="inference")
    for stage in ("aot_forward", "aot_inference", "inductor"):
        row = one(run.table(stage), op=WHOLE)
        assert (row.module, row.call, row.out_dtypes) == ("1", "instance_norm", ("float16",))
        assert "Traced with preserve(aten.instance_norm)." in run.notes(stage)
    backward = one(run.table("aot_backward"), op="aten.native_batch_norm_backward.default")
    assert backward.forward_id == one(run.table("aot_forward"), op=WHOLE).id
    assert one(replaced.table("aot_inference"), op=CUSTOM).module == "1"
    assert not rows(run.table(), op=WHOLE)
    assert not rows(ax.capture(model, x).table("aot_forward"), op=WHOLE)
    assert dispatcher() == before


@pytest.mark.slow
def test_every_composite_of_opinfo_is_kept_with_eagers_gradients_or_refused():
    from torch._functorch.aot_autograd import aot_function
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.utils._pytree import tree_leaves

    def outcome(fn, sample):
        x = sample.input
        results = [t for t in tree_leaves(fn(x, *sample.args)) if isinstance(t, torch.Tensor) and t.requires_grad]
        return results, gradients(torch.cat([t.flatten() for t in results]).real, [x])

    kept, errors, ops = [], {}, []

    def noting(graph, _):
        ops.append({getattr(node.target, "overloadpacket", None) for node in graph.graph.nodes})
        return make_boxed_func(graph.forward)

    for info in op_db:
        op = getattr(aten, info.aten_name or info.name.rpartition(".")[2], None)
        if op is None or not info.supports_autograd or torch.float32 not in info.supported_backward_dtypes("cpu"):
            continue
        overloads = [getattr(op, name) for name in op.overloads()]
        if not any(torch._C._dispatch_has_kernel(o.name()) and o._can_decompose() for o in overloads):
            continue
        samples = info.sample_inputs("cpu", torch.float32, requires_grad=True)
        sample = next((s for s in samples if isinstance(s.input, torch.Tensor) and s.input.numel() > 1), None)

        def fn(x, *args, info=info, sample=sample):
            return info.op(x, *args, **sample.kwargs)

        try:
            context, expected = ax.preserve(op), outcome(fn, sample)
            torch.testing.assert_close(outcome(aot_function(fn, noting), sample), expected)
        except Exception:  # A view, or an op that stock AOTAutograd cannot trace like this.
            continue
        ops.clear()
        try:
            with context:
                found = outcome(aot_function(fn, noting), sample)
            torch.testing.assert_close(found, expected, equal_nan=True)
            kept += [info.name] * (op in ops[0])
        except Exception as error:
            errors[info.name] = str(error)
    print(f"{len(kept)} kept; refused: {list(errors)}")
    assert {name: said[:300] for name, said in errors.items() if "cannot be preserved" not in said} == {}
    assert len(kept) > 60
