"""Observing changes nothing."""

import copy
import gc
import os
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from helpers import COMPILED, all_same_bits, load_case, one, same_bits
from models import MODELS, build, slow_but
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import ampexplore as ax


def torch_state():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        torch.autocast_increment_nesting(),
        torch.autocast_decrement_nesting(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.distributions.Distribution._validate_args,
        _get_current_dispatch_mode_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._dispatch_dump("aten::mm"),
        torch._C._dispatch_dump("aten::softmax.int"),
        nn.Module.__call__,
        dict(vars(torch.autocast)),
        "apply" in vars(torch.autograd.function._SingleLevelFunction),
        torch.autograd._engine_run_backward,
        torch.overrides.has_torch_function,
        torch._dynamo.eval_frame._stance.stance,
        torch._dynamo.eval_frame._stance.backend,
    )


def every_stage(run):
    for stage in run.stages:
        run.notes(stage)
    return run


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_buffers_and_rng_are_bit_equal(name, dtype):
    model, args, kwargs = build(name)

    def step():
        with torch.autocast("cpu", dtype=dtype):
            output = model(*args, **kwargs)
        loss = getattr(output, "loss", output)
        loss.backward()
        gradients = [p.grad for p in model.parameters()]
        return loss, getattr(output, "logits", None), gradients, list(model.buffers()), torch.get_rng_state()

    observed = ax.capture(step, autocast=False)
    assert observed.exception is None
    assert all_same_bits(observed.output, step())


@pytest.mark.parametrize("name", slow_but("conv_net"))
def test_a_model_is_as_before_after_every_stage(name):
    model, args, kwargs = build(name)
    kept = next(model.parameters())
    gradient = kept.grad = torch.ones_like(kept)
    weights, state = copy.deepcopy(model.state_dict()), torch_state()
    attributes = [set(vars(part)) for part in (*model.modules(), *model.parameters())]
    every_stage(ax.capture(model, args, kwargs))
    assert all_same_bits(dict(model.state_dict()), dict(weights))
    assert [p.grad for p in model.parameters() if p is not kept] == [None] * (len(list(model.parameters())) - 1)
    assert kept.grad is gradient
    assert same_bits(gradient, torch.ones_like(kept))
    assert torch_state() == state
    assert [set(vars(part)) for part in (*model.modules(), *model.parameters())] == attributes


@pytest.mark.parametrize("warm", [False, True])
def test_training_goes_on_as_if_no_capture_had_happened(warm):
    def train(observe):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        optimizer, scaler = (
            torch.optim.AdamW(model.parameters()),
            torch.amp.GradScaler("cpu", 8.0, growth_interval=1),
        )
        schedule, generator = (
            torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
            torch.Generator().manual_seed(1),
        )

        def step():
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(torch.randn(3, 4, generator=generator)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()

        if warm:
            step()
        if observe:
            assert every_stage(ax.capture(step, autocast=False)).exception is None
        step()
        return dict(model.state_dict()), optimizer.state_dict(), scaler.state_dict(), schedule.state_dict()

    assert all_same_bits(train(observe=True), train(observe=False))


def test_writes_of_every_kind_are_undone():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.cache, self.length = nn.Parameter(torch.ones(2)), None, 0
            self.register_buffer("average", torch.zeros(2))

        def forward(self, x, out, raw):
            self.average = self.average + x.detach()
            self.cache, self.length = x * 2, 2
            self.weight.data = self.weight.data * 3
            out[:1].add_(self.weight[:1])
            x.mul_(5).unsqueeze_(0)
            raw.numpy()[:] = 9
            return x

    model, x, out, raw = Stateful(), torch.ones(2), torch.zeros(2), torch.zeros(2)
    average = model.average
    run = every_stage(ax.capture(model, (x, out, raw)))
    assert run.output.tolist() == [[5, 5]]
    assert (x.tolist(), out.tolist(), raw.tolist(), model.weight.tolist()) == ([1, 1], [0, 0], [0, 0], [1, 1])
    assert (model.average is average, model.cache, model.length) == (True, None, 0)
    assert (out.requires_grad, x._version) == (False, 0)


def test_the_users_pending_graph_still_works():
    weight = torch.ones(2, requires_grad=True)
    hidden, other = weight.exp(), weight.sin()
    every_stage(ax.capture(lambda h: (h.mul_(2) * other).sum(), hidden))
    assert weight.grad is None
    (hidden + other).sum().backward()
    assert torch.equal(weight.grad, torch.ones(2).exp() + torch.ones(2).cos())


@pytest.mark.parametrize("rules", ["cpu", "cuda"])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_exception_or_ctrl_c_cleans_up(error, phase, rules):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))

    def stop(*_):
        raise error

    def fn(x):
        torch.rand(1), random.random(), np.random.rand()
        torch.autocast("cpu", dtype=torch.float16).__enter__()
        y = model(x)
        y.register_hook(stop) if phase == "backward" else stop()
        return y

    x, state = torch.randn(3, 2), torch_state()
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            ax.capture(fn, x, rules=rules)
    else:
        assert isinstance(ax.capture(fn, x, rules=rules).exception, ValueError)
    assert torch_state() == state
    assert model[0].running_mean.tolist() == [0, 0]
    assert ax.capture(model, x).exception is None


def test_ctrl_c_in_a_compiled_stage_leaves_it_to_be_asked_again():
    interrupts = []

    @torch.compiler.disable
    def maybe_stop():
        if interrupts:
            raise interrupts.pop()

    run = ax.capture(lambda x: (maybe_stop(), x.sin())[1], torch.ones(2))
    interrupts.append(KeyboardInterrupt())
    state = torch_state()
    with pytest.raises(KeyboardInterrupt):
        run.table("dynamo")
    assert torch_state() == state
    assert one(run.table("dynamo"), kind="op").call == "sin"


def test_the_users_compile_cache_is_kept_and_not_added_to():
    shapes = []

    def backend(module, inputs):
        shapes.append(tuple(module.graph.find_nodes(op="placeholder")[-1].meta["example_value"].shape))
        return module.forward

    def fn(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    counters = copy.deepcopy(dict(torch._dynamo.utils.counters))
    every_stage(ax.capture(fn, torch.ones(7)))
    assert _debug_get_cache_entry_list(fn.__code__) == []
    assert dict(torch._dynamo.utils.counters) == counters

    compiled = torch.compile(fn, backend=backend)
    compiled(torch.ones(3))
    assert [type(size) for (size,) in shapes] == [int, int], "the capture's shape made the user's compile dynamic"
    for target in (fn, compiled, lambda x: compiled(x) + 1):
        assert len(ax.capture(target, torch.ones(5)).fx("dynamo")) >= 2
    assert len(_debug_get_cache_entry_list(fn.__code__)) == 1
    compiled(torch.ones(3))
    assert len(shapes) == 2


def test_nothing_is_written_to_torchs_disk_caches(tmp_path):
    code = (
        "import torch, ampexplore as ax\n"
        "run = ax.capture(torch.nn.Linear(2, 2), torch.ones(2), rules='cuda')\n"
        "assert all(len(run.table(stage)) for stage in run.stages)\n"
    )
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCH_COMPILE_JOB_ID": "job"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("mode", ["no_grad", "inference"])
def test_the_transformer_fast_path_is_taken_as_it_is_unobserved(mode):
    model, args = load_case("encoder_fast_path_dtype").build()
    run = ax.capture(model, args, dtype="bf16", mode=mode)
    with torch.inference_mode(mode == "inference"), torch.no_grad(), torch.autocast("cpu"):
        assert same_bits(run.output, model(*args))
    assert "fast path" in str(run)


@pytest.mark.parametrize("crash", [False, True])
def test_a_capture_holds_no_activation_and_release_drops_the_rest(crash):
    refs = []

    class Model(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).tanh()
            refs.append(weakref.ref(hidden.untyped_storage()))
            return hidden @ torch.ones(5) if crash else hidden.sum()

    model, x = Model(2, 2), torch.ones(2)
    run = ax.capture(model, x)
    gc.collect()
    assert refs[0]() is None
    refs[:] = [weakref.ref(model), weakref.ref(x)]
    del model, x
    run.release()
    gc.collect()
    assert [ref() for ref in refs] == [None, None]
    assert run.stages == ("eager",)
    assert len(run.table()) > 3


def test_release_drops_the_weights_after_compiling_too():
    model = nn.Sequential(nn.Linear(2, 2))
    run, weight = every_stage(ax.capture(model, torch.ones(2))), weakref.ref(model[0].weight)
    del model
    run.release()
    gc.collect()
    assert weight() is None
    assert run.stages == ("eager", *COMPILED, "compiled_autograd", "inductor")


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_a_module_that_is_first_met_within_a_transform(transform):
    layers = {"hidden from names": nn.Linear(4, 4)}
    (layer,) = layers.values()
    before = layer.weight.detach().clone()

    def per_sample(x):
        return torch.vmap(transform(lambda row: layers["hidden from names"](row).tanh().sum()))(x)

    x = torch.randn(2, 4)
    run = ax.capture(per_sample, x, autocast=False)
    assert all_same_bits([run.output, layer.weight], [per_sample(x), before])
    assert not torch._C._functorch.is_functorch_wrapped_tensor(layer.weight)
