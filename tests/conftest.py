import ctypes
import gc
import os
import shutil
import sys

import pytest
import quick
import torch
import virtual
from helpers import require

import ampexplore as ax
from ampexplore.analysis.checks.facts import Facts
from ampexplore.api.captured import Captured
from ampexplore.runtime.internals.tf32 import MathModes

# Test processes, and the kernels and scripts that they start, run side by side on few cores.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

# These start first, so that no process is left alone with one at the end.
LONG_FILES = (
    "test_cases.py",
    "test_notebooks.py",
    "test_jupyterlab.py",
    "test_controls.py",
    "test_report.py",
    "test_command.py",
    "test_ranks.py",
    "test_on_device.py",
    "test_suite.py",
    "test_planted_faults.py",
)

# These run in a process of their own, which test_on_device.py starts.
collect_ignore = [] if "virtual_gpu" in sys.modules else ["on_device"]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the subset that tests/quick.py chooses")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that all stay alive. Searching them for garbage would take five seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(trylast=True)  # After `-m` has left out the slow tests.
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        chosen = quick.choose(items)
        config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
        items[:] = chosen
    items.sort(key=lambda item: item.path.name not in LONG_FILES)


def pytest_generate_tests(metafunc):
    """The sweep opens the reports in Firefox too."""
    if "browser" in metafunc.fixturenames and metafunc.definition.path.parent.name == "view":
        browsers = ["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
        metafunc.parametrize("browser", browsers, indirect=True, scope="module")


def broken_invariants(recording):
    if len(recording.by_id) != sum(len(stage.nodes) for stage in recording.stages.values()):
        yield "ids are not unique"
    for stage in recording.stages.values():
        earlier = set()
        for node in stage.nodes:
            if not earlier.issuperset(node.reads + node.reused):
                yield f"{node.id} reads a node that is not before it in its stage"
            if any(value.producer != node.id for value in node.outputs):
                yield f"{node.id} is not the producer of its outputs"
            if any(i and i not in recording.by_id for i in (node.forward_id, node.source_id, node.eager_id)):
                yield f"{node.id} links to a node that does not exist"
            if node.reason and not node.why:
                yield f"{node.id} has a reason and no sentence for it"
            earlier.add(node.id)
        if (stage.status == "failed") != (stage.failure is not None):
            yield f"{stage.name} is {stage.status}, which does not fit its failure"
        if not stage.nodes and not (stage.notes or stage.failure):
            yield f"{stage.name} is empty and does not say why"


@pytest.fixture(autouse=True)
def every_capture_is_sound(monkeypatch):
    recordings, init = [], Captured.__init__

    def noting(self, *args, **kwargs):
        init(self, *args, **kwargs)
        recordings.append(self.recording)

    monkeypatch.setattr(Captured, "__init__", noting)
    torch.manual_seed(0)
    yield
    assert [problem for recording in recordings for problem in broken_invariants(recording)] == []


@pytest.fixture(autouse=True)
def flags_are_as_in_a_new_process(monkeypatch):
    """Importing torch's own test helpers forbids setting flags, and libraries under test set TF32 for good."""
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True)
    before = MathModes()
    yield
    before.set()


@pytest.fixture(autouse=True)
def the_virtual_gpu_has_room_again():
    yield
    if device := sys.modules.get("virtual_gpu"):
        device.counter("capacity").value = 0


@pytest.fixture(params=["cpu-path", "accelerator-path"])
def either_path(request, monkeypatch):
    """Statistics are taken as on a CPU, and then as on a GPU."""
    monkeypatch.setenv("AMPEXPLORE_ACCELERATOR_PATH", str(int(request.param == "accelerator-path")))


@pytest.fixture(scope="session")
def dot():
    return require(shutil.which("dot"), "Graphviz's dot on PATH")


@pytest.fixture(scope="session")
def virtual_environment():
    """Gives `virtual.environment`, where the virtual GPU can be built."""
    if not virtual.is_cpu_build():
        pytest.skip("the virtual GPU needs a CPU build of torch")
    require(virtual.available(), "g++ on PATH")
    return virtual.environment


@pytest.fixture(scope="session")
def pretrained():
    """Downloads a model, and gives its name."""
    import huggingface_hub

    def download(name):
        try:
            huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.model", "model.safetensors"])
        except Exception as error:
            require(False, f"a download of {name}: {error}")
        return name

    return download


@pytest.fixture(autouse=True)
def a_pretrained_model_gives_its_memory_back(request):
    """glibc keeps the gigabytes that such a test has freed, and the tests of the other process need them."""
    yield
    if "pretrained" in request.fixturenames:
        gc.collect()
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            malloc_trim(0)


@pytest.fixture(scope="session")
def pretrained_gpt2(pretrained):
    return pretrained("openai-community/gpt2")


@pytest.fixture(scope="module")
def browser(request):
    from playwright.sync_api import sync_playwright

    def program(what, *names):
        return require(next(filter(None, map(shutil.which, names)), None), what)

    with sync_playwright() as playwright:
        if getattr(request, "param", "chromium") == "firefox":
            # This channel drives an ordinary Firefox, over WebDriver BiDi.
            path = program("Firefox on PATH", "firefox-esr", "firefox")
            launched = playwright.firefox.launch(executable_path=path, channel="moz-firefox")
        else:
            names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
            quiet = [
                "--disable-background-networking",
                "--disable-component-update",
                "--disable-sync",
                "--disable-quic",
            ]
            path = program("Chromium on PATH, or in $CHROMIUM", *names)
            launched = playwright.chromium.launch(executable_path=path, args=quiet)
        yield launched
        launched.close()


@pytest.fixture(params=["live", "from files"])
def compare(request, tmp_path):
    """`ax.compare`, on the captures themselves and by way of files."""

    def from_files(*runs):
        for name, run in zip("ab", runs, strict=True):
            run.save(tmp_path / f"{name}.ampx", sketches=True)
        return ax.compare(*(ax.load(tmp_path / f"{name}.ampx") for name in "ab"))

    return ax.compare if request.param == "live" else from_files


@pytest.fixture(autouse=True)
def checks_must_not_raise(monkeypatch):
    """For users, a check that raises leaves the verdict incomplete. Here it fails the test. Gives the real method."""
    real = Facts.note_failed_checks

    def fail(facts, names, error):
        raise error

    monkeypatch.setattr(Facts, "note_failed_checks", fail)
    return real
