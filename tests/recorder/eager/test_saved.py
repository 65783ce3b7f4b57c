"""The memory that autograd keeps for backward."""

import models
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampexplore as ax


def listed(run, stage="eager"):
    return run.saved_tensors(stage)[["module", "name", "role", "dtype", "bytes"]].values.tolist()


def test_each_saved_tensor_has_its_module_name_and_role():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2, bias=False), nn.LayerNorm(2, bias=False))
    run = ax.capture(model, torch.ones(3, 4), rules="cuda")
    assert sorted(listed(run)) == [
        ["0", "input", "cast", "float16", 3 * 4 * 2],
        ["1", "relu", "activation", "float16", 3 * 8 * 2],  # The next layer saves the same memory.
        ["2", "2.weight", "cast", "float16", 2 * 8 * 2],
        ["3", "3.weight", "parameter", "float32", 2 * 4],
        ["3", "layer_norm", "activation", "float32", 3 * 4],
        ["3", "layer_norm", "activation", "float32", 3 * 4],
        ["3", "layer_norm", "activation", "float32", 3 * 2 * 4],
    ]
    assert "Saved for backward, beyond the weights: 104 B of float16, 48 B of float32" in repr(run)
    assert {"cast", "parameter", "activation"} == set(run.saved_tensors("aot_backward").role)
    with pytest.raises(ValueError, match="'eager' and 'aot_backward'"):
        run.saved_tensors("aot_forward")


@pytest.mark.parametrize("name", ["gpt2", "conv_net"])
def test_the_total_is_what_saved_tensor_hooks_see(name):
    model, args, kwargs = models.build(name)
    storages = {}

    def pack(tensor):
        if tensor.dim() or tensor.dtype is not torch.float64:  # Not a Python number.
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), torch.autocast("cpu"):
        model(*args, **kwargs)
    saved = ax.capture(model, args, kwargs).saved_tensors()
    assert saved.bytes.sum() == sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_only_its_input(reentrant):
    def fn(x):
        return checkpoint(lambda h: h.sin().cos().exp(), x + 1, use_reentrant=reentrant).sum()

    assert ax.capture(fn, torch.ones(10, requires_grad=True)).saved_tensors().bytes.tolist() == [40]


def test_a_view_keeps_all_of_its_base_and_a_function_what_it_stashes():
    class Stashes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.mask = x > 0
            return x * 2

        backward = staticmethod(lambda ctx, gradient: gradient)

    run = ax.capture(lambda x: Stashes.apply((x + 1)[:2]).sum(), torch.ones(10, requires_grad=True))
    assert run.saved_tensors()[["dtype", "shape", "bytes"]].values.tolist() == [
        ["float32", (2,), 40],
        ["bool", (2,), 2],
    ]


def test_of_several_steps_the_largest_counts():
    weight = torch.ones(1, requires_grad=True)
    with ax.record() as run:
        for size in (2, 8, 4):
            (weight * torch.ones(size)).sum().backward()
    assert run.saved_tensors().bytes.tolist() == [32]


def test_dropout_keeps_a_bool_mask_under_cudas_rules():
    x = torch.ones(10, requires_grad=True)
    cuda, cpu = (ax.capture(nn.Dropout(), x, rules=rules).saved_tensors() for rules in ("cuda", "cpu"))
    assert [(*table.dtype, *table.bytes) for table in (cuda, cpu)] == [("bool", 10), ("float32", 40)]
