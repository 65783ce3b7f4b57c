"""The tensors of finished runs do not wait for Python's garbage collector."""

import gc

import pytest
import torch
from torch import nn

import ampexplore as ax
from ampexplore.errors import NoRoom
from ampexplore.rerun.plan import SitePlan
from ampexplore.rerun.rerun import rerun
from ampexplore.rerun.sites import Locator
from ampexplore.rerun.widening import AllInFloat32

WEIGHT_SHAPE = (4100, 4100)


def weights_alive():
    tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, nn.Parameter)]
    with torch._C.DisableTorchFunction():  # A float32 run would make a stand-in for each.
        return sum(tensor.shape == WEIGHT_SHAPE for tensor in tensors)


def weights_in_cycles():
    """How many tensors of the weight's shape a collection frees."""
    before = weights_alive()
    gc.collect()
    return before - weights_alive()


@pytest.fixture
def collector_off():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_an_analysis_of_a_large_step_leaves_no_tensor_in_a_cycle(collector_off):
    run = ax.capture(nn.Linear(*WEIGHT_SHAPE).bfloat16(), torch.randn(1, WEIGHT_SHAPE[0]).bfloat16(), rules="cuda")
    assert run.diagnose().complete
    assert weights_in_cycles() == 0
    run.accuracy()
    assert weights_in_cycles() == 0


def test_a_run_of_a_large_step_begins_without_the_garbage_of_earlier_ones(collector_off):
    model, waiting = nn.Linear(*WEIGHT_SHAPE).bfloat16(), []
    run = ax.capture(model, torch.randn(1, WEIGHT_SHAPE[0]).bfloat16(), rules="cuda")
    with model.register_forward_pre_hook(lambda *_: waiting.append(weights_in_cycles())):
        run.accuracy()
    assert len(waiting) > 1 and not any(waiting)


def test_a_run_begins_without_the_garbage_of_one_that_ran_out_of_memory(collector_off):
    def runs_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def in_float32():
        rerun(captured.program, captured.recording, SitePlan(Locator(captured.program), default=AllInFloat32()))

    model, waiting = nn.Linear(*WEIGHT_SHAPE).bfloat16(), []
    captured = ax.capture(model, torch.randn(1, WEIGHT_SHAPE[0]).bfloat16(), rules="cuda")._captured
    with model.register_forward_hook(runs_out), pytest.raises(NoRoom):
        in_float32()
    with model.register_forward_pre_hook(lambda *_: waiting.append(weights_in_cycles())):
        in_float32()
    assert waiting == [0]
