"""Pasted code cannot import ours, so it has its own way to run a call in float32. The two must give the same."""

import copy

import pytest
import torch
import torch.nn.functional as F

import ampexplore as ax
from ampexplore.model.accuracy import CallSite
from ampexplore.model.repair import Patch
from ampexplore.rerun.upcast import in_float32
from ampexplore.view import pasted


def half(*shape):
    return torch.randn(*shape).half()


# Each gives a function, its arguments and its keywords.
CALLS = {
    "a product": lambda: (F.linear, (half(4, 8), torch.randn(3, 8)), {"bias": half(3)}),
    "a list of operands": lambda: (torch.cat, ([half(2), half(3).bfloat16()],), {}),
    "integers and float64": lambda: (torch.mul, (torch.arange(3), half(3).double()), {}),
    "a dtype that is named": lambda: (torch.sum, (half(9),), {"dtype": torch.float16}),
    "a conversion": lambda: (torch.Tensor.half, (torch.randn(4),), {}),
    "running statistics": lambda: (F.batch_norm, (half(6, 3), half(3), half(3).abs()), {"training": True}),
}


@pytest.mark.parametrize("kind", CALLS)
def test_pasted_code_runs_a_call_as_a_plan_does(kind):
    func, args, kwargs = CALLS[kind]()
    own_args = copy.deepcopy(args)

    def fn(*args):
        return func(*args, **kwargs)

    recording = ax.capture(torch.neg, half(1), mode="no_grad")._captured.recording
    site = CallSite("", func.__name__, None, None)
    patch = Patch("fn", "fn", calls=((func.__name__, None),), sites=(site,))
    names = {"fn": fn}
    exec(pasted.source([patch], recording), names)
    with torch.autocast("cpu", torch.float16):
        planned = in_float32(func, own_args, kwargs)
        result = names["fn"](*args)
    assert planned.dtype.itemsize >= 4
    torch.testing.assert_close((result, args), (planned, own_args), rtol=0, atol=0)
