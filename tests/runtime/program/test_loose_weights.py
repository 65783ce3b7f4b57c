"""Weights that no module holds as parameters, and that no variable names directly."""

import types

import pytest
import torch
from torch import nn

import ampexplore as ax


def loss_of(first, second, x):
    return 1e-9 * (torch.tanh(x @ first) @ second).float().square().mean()  # Its gradients are below float16's range.


def in_list(first, second):
    weights = [first, second]
    return lambda x: loss_of(*weights, x), ["weights[0]", "weights[1]"]


def in_dict(first, second):
    params = {"in": first, "out": second}
    return lambda x: loss_of(*params.values(), x), ["params['in']", "params['out']"]


def in_object(first, second):
    state = types.SimpleNamespace(a=first, more=[second])
    return lambda x: loss_of(state.a, state.more[0], x), ["state.a", "state.more[0]"]


def in_module(first, second):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [first, second]

        def forward(self, x):
            return loss_of(*self.layers, x)

    net = Net()
    return lambda x: net(x), ["layers[0]", "layers[1]"]


def in_optimizer(first, second):
    optimizer = torch.optim.SGD([first, second])
    return lambda x: loss_of(*optimizer.param_groups[0]["params"], x), ["unnamed", "unnamed#2"]


def weights_and_batch():
    return torch.randn(8, 16, requires_grad=True), nn.Parameter(torch.randn(16, 4)), torch.randn(32, 8)


@pytest.mark.parametrize("holder", [in_list, in_dict, in_object, in_module, in_optimizer])
def test_their_gradients_are_compared(holder):
    first, second, x = weights_and_batch()
    norms = [float(g.norm()) for g in torch.autograd.grad(loss_of(first, second, x), [first, second])]
    step, names = holder(first, second)

    run = ax.capture(step, x, dtype="fp16")
    table = run.gradient_errors().set_index("name")
    assert sorted(table.index) == names
    assert list(table.norm[names]) == pytest.approx(norms, rel=1e-4, abs=0)
    assert list(table.rel_error) == [1, 1]
    assert run.repair().sites
    assert first.grad is None and second.grad is None


def test_the_compiled_run_has_their_gradients_too():
    first, second, x = weights_and_batch()
    weights = [first, second]
    found = ax.capture(lambda x: torch.tanh(x @ weights[0]) @ weights[1], x, dtype="bf16").diagnose(compiled=True)
    assert [finding.check for finding in found if finding.severity != "note"] == []
    assert "2 gradients" in str(found)
