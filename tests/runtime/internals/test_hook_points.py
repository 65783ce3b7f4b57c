"""Walks the table of what we patch in torch."""

import ast
import inspect
import itertools
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from helpers import TESTS
from torch import nn

import ampexplore as ax
from ampexplore import cli
from ampexplore.errors import TorchTooDifferent, resting_on_torch
from ampexplore.recorder.eager.functions import APPLY_IS_NATIVE
from ampexplore.rerun.device_bound import OnDevice
from ampexplore.rerun.saved import SavedOnHost
from ampexplore.runtime.emulation import emulating
from ampexplore.runtime.internals import hook_points, ranks
from ampexplore.runtime.internals.hook_points import ABSENT, TARGETS, hook
from ampexplore.runtime.internals.lookup import find
from ampexplore.runtime.program.undo import Undo

PAGE = (TESTS.parent / "docs" / "internals" / "patches-to-torch.md").read_text(encoding="utf-8")
ALL = {f"{path}.{name}" for path, names in TARGETS.items() for name in names.split()}
OTHER_VERSIONS = (
    {"torch.autograd.function._SingleLevelFunction.apply"}
    if APPLY_IS_NATIVE
    else {"torch.autograd.Function.apply", "torch.autograd.function.FunctionMeta.__getattribute__"}
)
if not hasattr(torch.autograd.function.BackwardCFunction, "apply_boxed"):
    OTHER_VERSIONS.add("torch.autograd.function.BackwardCFunction.apply_boxed")
# Imitation patches these only where there is no CUDA.
needs_a_cpu_build = pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")


def owner_of(path):
    """Two methods are patched only in the op or the subclass that is used."""
    return {"torch._ops.OpOverload": torch.ops.aten.silu.default}.get(path) or find(path)


def held():
    """What each target's owner holds now."""
    found = {"torch.optim.Optimizer.step": {"step": vars(torch.optim.SGD)["step"]}}
    for target in ALL - found.keys():
        path, _, name = target.rpartition(".")
        own = vars(owner_of(path))
        found[target] = {k: v for k, v in own.items() if callable(v)} if name == "*" else {name: own.get(name, ABSENT)}
    return found


def changed_since(before):
    now = held()
    return {target for target in ALL if any(now[target].get(k) is not v for k, v in before[target].items())}


def test_the_page_lists_the_table():
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \| \S", PAGE, flags=re.MULTILINE)
    assert {path: names.replace("`", "") for path, names in rows} == TARGETS


def test_each_target_exists():
    named = {target for target in ALL - OTHER_VERSIONS if not target.endswith("*")}
    assert {t for t in named if not hasattr(find(t.rpartition(".")[0]), t.rpartition(".")[2])} == {
        "torch.version.__getattr__"  # We add it.
    }


def test_each_frame_name_is_a_function_of_torch():
    names = {name for constant, name in vars(hook_points).items() if constant.endswith("_FRAME")}
    homes = ("torch.nn.modules.module", "torch._dynamo.eval_frame", "torch.amp.autocast_mode")
    defined = set(re.findall(r"def (\w+)\(", "".join(inspect.getsource(find(home)) for home in homes)))
    assert names == set(re.findall(r"`(\w+)`", PAGE.rpartition("by name")[2])) <= defined


@needs_a_cpu_build
def test_each_target_is_replaced_by_some_run_and_put_back(monkeypatch, tmp_path):
    torch.optim.SGD([torch.ones(1)])  # Torch wraps `step` for good when the first one is made.
    torch.compile(torch.cos, backend="eager")(torch.ones(1))  # So does dynamo with `Module.__init__`.
    before, replaced, rebuild = held(), set(), hook_points._rebuild

    def spy(owner, name):
        rebuild(owner, name)
        if (owner, name) not in seen:
            seen.add((owner, name))
            replaced.update(changed_since(before))

    seen = set()
    monkeypatch.setattr(hook_points, "_rebuild", spy)
    run = ax.capture(nn.Linear(2, 2), torch.ones(1, 2), rules="cuda")
    run.accuracy()
    ax.capture(torch.compile(torch.sin, backend="eager"), torch.ones(2), mode="no_grad").diagnose()
    with ax.preserve(torch.ops.aten.silu):
        assert len(run.table("inductor")) and len(run.table("compiled_autograd"))
    for device in ("xpu", "mps"):
        with emulating(device):
            pass
    with monkeypatch.context() as job:
        job.setattr(ranks, "has_peers", lambda: True)
        with ranks.alone([], []):
            pass
    with ExitStack() as on_a_full_card:
        SavedOnHost(Undo(), None, has_kernels=False).hook(on_a_full_card)
        OnDevice(run._captured.recording, None).hook(on_a_full_card)
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import torch\ntorch.optim.SGD([torch.ones(1)])\ntorch.nn.Linear(1, 1)(torch.ones(1))")
    cli.main(["run", "train.py"])
    # The one is put back to the value that it had, so it only differs where dynamo has changed it.
    assert ALL - replaced - {"torch.distributions.Distribution._validate_args"} == OTHER_VERSIONS & ALL
    assert (torch.distributions.Distribution, "_validate_args") in seen
    assert changed_since(before) == set()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_all_is_put_back_after_an_exception(error):
    before = held()
    with pytest.raises(error), ax.preserve(torch.ops.aten.silu), ax.record(rules="cuda"):
        assert {"torch.nn.Module.__call__", "torch.autocast.__enter__"} <= changed_since(before)
        raise error
    assert changed_since(before) == set()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_subscribers_may_leave_in_any_order(order):
    original, stacks = nn.Module.__call__, {number: ExitStack() for number in range(3)}
    for number, stack in stacks.items():
        hook(stack, "torch.nn.Module.__call__")(lambda stock, module, x, n=number: [*stock(module, x), n])
    for number in order:
        assert nn.Identity()([]) == list(stacks)
        stacks.pop(number).close()
    assert nn.Module.__call__ is original


def test_a_target_must_be_in_the_table_and_in_torch(monkeypatch):
    with ExitStack() as stack, pytest.raises(KeyError, match=r"torch\.add is not in"):
        hook_points.replace(stack, "torch.add", None)
    monkeypatch.delattr(torch.cuda, "CUDAGraph")
    with ExitStack() as stack, pytest.raises(TorchTooDifferent, match="CUDAGraph"), resting_on_torch("This"):
        hook_points.replace(stack, "torch.cuda.CUDAGraph.replay", None)


def test_a_scaler_that_is_defined_during_a_run_is_recorded():
    model = nn.Linear(2, 2)
    with ax.record() as run:

        class Scaler(torch.amp.GradScaler):
            def update(self):
                pass

        scaler = Scaler("cpu")
        scaler.scale(model(torch.ones(2)).sum()).backward()
        scaler.update()
        hooked = Scaler.update
    assert [event.kind for event in run._captured.recording.evidence.events] == ["scale", "backward", "update"]
    assert Scaler.update is hooked.__wrapped__


def patches_in(source):
    """The lines that set an attribute of something that was imported from torch."""
    tree, names = ast.parse(source), {"C", "_T"}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                if (getattr(node, "module", None) or alias.name).split(".")[0] == "torch":
                    names.add(alias.asname or alias.name.split(".")[0])
    for node in ast.walk(tree):
        owners = [node.value] if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load) else []
        if isinstance(node, ast.Call):
            words = [node.func, *node.args]  # Also `stack.callback(setattr, owner, ...)`.
            setters = ("patched", "setattr", "delattr")
            owners = [b for a, b in itertools.pairwise(words) if ast.unparse(a).rpartition(".")[2] in setters]
        if any(re.match(r"\w*", ast.unparse(owner))[0] in names for owner in owners):
            yield node.lineno


def test_no_source_file_patches_torch_around_the_table():
    assert len(list(patches_in("from torch import nn\nnn.Module.train = 1\npatched(nn.Module, 'eval', 1)"))) == 2
    files = (TESTS.parent / "ampexplore").rglob("*.py")
    assert [f"{file.name}:{line}" for file in files for line in patches_in(file.read_text(encoding="utf-8"))] == []
