"""Networks put together at random from stock layers have no fault, and must draw no alarm."""

import random

import families
import pytest
import torch
import torch.nn.functional as F
from programs import alarms, total
from steps import full_step
from torch import nn
from torch.utils._pytree import tree_leaves

import ampexplore as ax

WIDTH = 16


class Apply(nn.Module):
    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(layers)

    def forward(self, x):
        return self.fn(x, *self.layers)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def attend(x, layer):
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    return x + (layer(x) @ x.mT / 4).masked_fill(future, -torch.inf).softmax(-1) @ x


def route(x, gate, expert):
    weight, choice = gate(x).softmax(-1).max(-1, keepdim=True)
    return x + weight * torch.where(choice % 2 == 0, expert(x), -expert(x))


LAYERS = [
    lambda: nn.Sequential(linear(), nn.ReLU()),
    lambda: nn.Sequential(linear(), nn.GELU(), nn.Dropout(0.1)),
    lambda: nn.Sequential(linear(), nn.Tanh()),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.RMSNorm(WIDTH, eps=1e-6),
    lambda: nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True),
    lambda: Apply(attend, linear()),
    lambda: Apply(route, linear(), linear()),
    lambda: Apply(lambda x, a, b: x + a(x) * F.silu(b(x)), linear(), linear()),
    lambda: Apply(
        lambda x, conv, norm: norm(conv(x.mT)).mT, nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH)
    ),
    lambda: Apply(lambda x, rnn: rnn(x.float())[0], nn.GRU(WIDTH, WIDTH, batch_first=True)),
]
ENDS = [
    lambda y, x: y,
    lambda y, x: y.softmax(-1),
    lambda y, x: F.normalize(y, dim=-1),
    lambda y, x: (y.mean(), y.argmax(-1)),
    lambda y, x: F.mse_loss(y, x),
    lambda y, x: F.cross_entropy(y.flatten(0, 1), x.argmax(-1).flatten()),
    lambda y, x: y[:, -1, 0],
]


def weighed_mean(output):
    parts = [part.float() for part in tree_leaves(output) if part.requires_grad]
    return sum((part * torch.arange(part.numel()).view_as(part).cos()).mean() for part in parts)


def false_alarms(seed, with_optimizer):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    net = nn.Sequential(linear(), *(choose.choice(LAYERS)() for _ in range(choose.randint(1, 4))))
    end, x = choose.choice(ENDS), torch.randn(choose.choice([2, 4]), choose.choice([3, 8]), WIDTH)
    dtype, rules = choose.choice(["float16", "bfloat16"]), choose.choice(["cpu", "cuda"])
    if with_optimizer:
        step = full_step(net, lambda x: weighed_mean(end(net(x), x)), getattr(torch, dtype))
        run = ax.capture(step, (x,), rules=rules, autocast=False)
    else:
        run = ax.capture(Apply(lambda x, net: end(net(x), x), net), (x,), dtype=dtype, rules=rules, loss=total)
    assert run.exception is None
    return alarms(run.diagnose())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 200))])
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_random_network_draws_no_alarm(seed, with_optimizer):
    assert false_alarms(seed, with_optimizer) == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("seed", range(6))
def test_gradients_that_are_zero_but_for_rounding_draw_no_alarm(seed, dtype):
    """The rows of a new LayerNorm sum to zero, so no gradient passes through it from the sum of its output."""
    torch.manual_seed(seed)
    net = nn.Sequential(linear(), nn.Tanh(), nn.Linear(WIDTH, WIDTH, bias=False), nn.LayerNorm(WIDTH))
    run = ax.capture(net, (torch.randn(4, 8, WIDTH),), dtype=dtype, rules="cuda", loss=total)
    assert alarms(run.diagnose()) == []


@pytest.mark.slow
@pytest.mark.parametrize("has_half_weights", [False, True])
@pytest.mark.parametrize("dtype, rules", [(torch.bfloat16, "cpu"), (torch.bfloat16, "cuda"), (torch.float16, "cuda")])
@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_healthy_architecture_draws_no_alarm(name, dtype, rules, has_half_weights):
    model, batch = families.build(name, dtype if has_half_weights else torch.float32)
    families.assert_no_alarm(families.capture(model, batch, dtype, rules))
