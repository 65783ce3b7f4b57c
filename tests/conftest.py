import os
import shutil

import pytest
import torch

from ampexplore.api.captured import Captured

# Test processes, and the kernels and scripts that they start, run side by side on few cores.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

# These start first, so that no process is left alone with one at the end.
LONG_FILES = (
    "test_notebooks.py",
    "test_jupyterlab.py",
    "test_controls.py",
    "test_report.py",
    "test_command.py",
    "test_ranks.py",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONG_FILES)


def require(found, what):
    """Skip where something is missing, except in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


@pytest.fixture(autouse=True)
def every_capture_is_sound(monkeypatch):
    recordings, init = [], Captured.__init__

    def noting(self, *args, **kwargs):
        init(self, *args, **kwargs)
        recordings.append(self.recording)

    monkeypatch.setattr(Captured, "__init__", noting)
    torch.manual_seed(0)
    yield
    assert [problem for recording in recordings for problem in recording.problems()] == []


@pytest.fixture(params=["cpu-path", "accelerator-path"])
def either_path(request, monkeypatch):
    """Statistics are taken as on a CPU, and then as on a GPU."""
    monkeypatch.setenv("AMPEXPLORE_ACCELERATOR_PATH", str(int(request.param == "accelerator-path")))


@pytest.fixture(scope="session")
def dot():
    return require(shutil.which("dot"), "Graphviz's dot on PATH")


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


@pytest.fixture(scope="session")
def pretrained_gpt2(pretrained):
    return pretrained("openai-community/gpt2")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = require(next(filter(None, map(shutil.which, names)), None), "Chromium on PATH, or in $CHROMIUM")
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=quiet)
        yield chromium
        chromium.close()
