import gc
import sys
import threading
import tracemalloc

import pytest
import torch
from helpers import all_same_bits
from torch import nn

import ampexplore as ax
from ampexplore.recorder.eager import recorder, values
from ampexplore.runtime.internals.lookup import private


def small_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
    return model, torch.randn(4, 3)


def state_of_torch(model):
    """All that a capture patches, registers or switches."""
    patchable = (torch, torch.autograd, torch.overrides, torch.amp.autocast_mode, torch.cuda, nn.Module, torch.Tensor)
    patchable += (torch.autocast, torch.amp.GradScaler, torch.autograd.function.BackwardCFunction)
    hooks = [len(table) for part in model.modules() for name, table in vars(part).items() if name.endswith("_hooks")]
    return {
        "attributes": [
            {name: id(thing) for name, thing in vars(owner).items() if callable(thing)} for owner in patchable
        ],
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "keys": (str(torch._C._dispatch_tls_local_exclude_set()), str(torch._C._dispatch_tls_local_include_set())),
        "kernels": sorted(torch.library._impls),
        "autocast": [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        "switches": (torch.is_grad_enabled(), torch._C._is_torch_function_enabled(), gc.get_threshold()),
        "hooks": (hooks, len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks)),
        "rng": torch.get_rng_state().tolist(),
        "weights": [(t.tolist(), t.grad) for t in model.state_dict(keep_vars=True).values()],
    }


@pytest.mark.parametrize("rules", ["cpu", "cuda"])
def test_a_hundred_captures_leak_nothing(rules, monkeypatch):
    monkeypatch.undo()  # A fixture keeps every recording, to check it.
    model, x = small_step()

    def capture(times):
        for _ in range(times):
            ax.capture(model, x, rules=rules)
        gc.collect()
        return len(gc.get_objects()), sys.getallocatedblocks()

    capture(5)
    before = state_of_torch(model)
    objects, blocks = capture(0)
    objects_after, blocks_after = capture(100)
    assert objects_after - objects < 100
    assert blocks_after - blocks < 1000
    assert state_of_torch(model) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("rules", ["cpu", "cuda"])
def test_an_interrupt_or_an_exception_at_any_op_leaves_torch_as_it_was(error, rules, monkeypatch):
    model, x = small_step()
    whole = ax.capture(model, x, rules=rules)
    before, end, countdown = state_of_torch(model), recorder.Recorder._append, [0]

    def end_or_raise(*args):
        countdown[0] -= 1
        if countdown[0] == 0:
            raise error
        return end(*args)

    with monkeypatch.context() as patch:
        patch.setattr(recorder.Recorder, "_append", end_or_raise)
        for position in range(1, len(whole.table()) + 1):
            countdown[0] = position
            try:
                assert isinstance(ax.capture(model, x, rules=rules).exception, MemoryError)
            except KeyboardInterrupt:
                assert error is KeyboardInterrupt
            assert state_of_torch(model) == before, position
    assert all_same_bits(ax.capture(model, x, rules=rules).output, whole.output)


def test_a_capture_on_another_thread_is_refused_and_disturbs_nothing():
    refusals = []

    def other():
        with pytest.raises(RuntimeError, match="Another capture is running") as caught:
            ax.capture(torch.cos, torch.ones(2))
        refusals.append(caught.value)

    def step(x):
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        return x.sin()

    assert list(ax.capture(step, torch.ones(2)).table().call) == ["sin"]
    assert len(refusals) == 1


def test_a_runaway_loop_stops_being_recorded_and_is_still_undone(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_OPS", 10)
    total = torch.zeros(1)

    def loop(times):
        for _ in range(times):
            total.add_(total.new_ones(1).mul_(2))
        return total.item()

    run = ax.capture(loop, (50,))
    assert (run.output, total.item(), len(run.table())) == (100, 0, 10)
    assert "Recording stopped at 10 ops; 141 more ran unrecorded." in run.notes()

    def peak(times):
        tracemalloc.start()
        ax.capture(loop, (times,))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1000) < 2 * peak(50)


def test_a_missing_private_api_turns_off_one_feature_and_says_so(monkeypatch):
    run = ax.capture(*small_step())
    with monkeypatch.context() as patch:
        patch.delattr(torch._dynamo.compiled_autograd, "_enable")
        with pytest.warns(UserWarning, match="not available with torch .* lacks a private API .*_enable"):
            assert run.table("compiled_autograd").attrs["status"] == "failed"
    assert run.table("aot_backward").attrs["status"] == "ok"

    monkeypatch.delattr(torch.serialization, "default_restore_location")
    before = state_of_torch(nn.Identity())
    with pytest.raises(RuntimeError, match=r"rules='cuda' is not available with torch .*default_restore_location"):
        ax.capture(torch.sin, torch.ones(2), rules="cuda")
    assert state_of_torch(nn.Identity()) == before
    assert ax.capture(torch.sin, torch.ones(2)).exception is None


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Lacking:
    """A module of torch's as ampexplore would find it in a version without one name. Torch itself keeps the name."""

    def __init__(self, module, name):
        self.module, self.name = module, name

    def __getattr__(self, name):
        return getattr(torch._C if name == self.name else self.module, f"{name}_gone" if name == self.name else name)


def test_the_eager_stage_goes_on_without_a_part_that_it_can_spare(monkeypatch):
    def step(x):
        return Double.apply(x @ x).sum()

    x = torch.ones(2, 2, requires_grad=True)
    monkeypatch.setattr(torch._C, "_autograd", Lacking(torch._C._autograd, "SavedTensor"))
    monkeypatch.delitem(sys.modules, "ampexplore.recorder.eager.functions", raising=False)
    monkeypatch.setitem(sys.modules, "torch.autograd.function", Lacking(torch.autograd.function, "BackwardCFunction"))
    run = ax.capture(step, x, dtype="bf16")
    table, notes = run.table(), " ".join(run.notes())
    assert run.output == 16 and run.saved_tensors().empty and "group" not in set(table.kind)
    assert set(table[table.op == "aten.mm.default"].out_dtypes) == {("bfloat16",)}
    assert "Showing custom Functions as groups is not available" in notes and "BackwardCFunction" in notes
    assert "Listing the tensors saved for backward is not available" in notes and "SavedTensor" in notes


def test_the_code_is_not_blamed_when_recording_itself_lacks_a_private_api(monkeypatch):
    model, x = small_step()
    ax.capture(model, x)
    monkeypatch.setattr(values, "keys_of", private("torch._C._dispatch_keys_gone"))
    before = state_of_torch(model)
    with pytest.raises(RuntimeError, match=r"capture\(\) is not available with torch .*_dispatch_keys"):
        ax.capture(model, x)
    assert state_of_torch(model) == before
    with pytest.raises(RuntimeError, match=r"record\(\) is not available with torch"), ax.record():
        x.sin()


def test_the_codes_own_reach_for_a_missing_name_is_its_own_fault():
    run = ax.capture(lambda x: torch._no_such_function(x.sin()), torch.ones(2))
    assert type(run.exception) is AttributeError
