"""`ampexplore run` leaves the choice of GPUs to the script. The virtual GPU, as CUDA does, reads it only once."""

import importlib
import json
import subprocess
import sys

import pytest
import torch

import ampexplore as ax
from ampexplore import cli

# It shows one GPU of two, or both, and then uses only the last that it sees.
SCRIPT = """
import atexit, json, os, sys

os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[1]
import torch
from virtual_gpu import counter

seen = {"started_before": counter("started").value, "devices": torch.cuda.device_count()}
atexit.register(lambda: print(json.dumps(seen | {"contexts": [counter("has_context", i).value for i in (0, 1)]})))
device = torch.device("cuda", seen["devices"] - 1)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for size in (1, 1, 1e6):
    x = torch.randn(4, 8, device=device) * size
    with torch.no_grad(), torch.autocast("cuda", torch.float16):
        model(x)
    with torch.autocast("cuda", torch.float16):
        loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("options", "visible", "contexts"),
    [
        ("--watch --rules cuda --repair", "1,0", [0, 1]),
        pytest.param("", "1", [1, 0], marks=slow),
        pytest.param("--step 3 --diagnose", "0,1", [0, 1], marks=slow),
        pytest.param("--inference --rules cuda", "1", [1, 0], marks=slow),
        pytest.param("--inference --watch", "0,1", [0, 1], marks=slow),
    ],
)
def test_the_script_chooses_its_gpus(options, visible, contexts, virtual_environment, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "ampexplore", "run", "train.py", *options.split(), "--save", "step.ampx"]
    variables = virtual_environment(devices=2)
    done = subprocess.run([*command, "--", visible], env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("}\n"), done.stdout + done.stderr
    devices = len(visible.split(","))
    assert json.loads(done.stdout.splitlines()[-1]) == {"started_before": 0, "devices": devices, "contexts": contexts}
    products = ax.load(tmp_path / "step.ampx").table().query("op == 'aten.addmm.default'")
    assert set(products.device) == {f"cuda:{devices - 1}"}


@pytest.mark.parametrize("options", ["", "--watch", "--inference", "--diagnose", "--rules cpu", "--rules cuda --watch"])
def test_nothing_is_asked_of_a_cuda_build_with_no_gpu_before_the_script_runs(options, monkeypatch, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("about machines with no GPU")
    for job in ("chosen_step", "watched"):
        importlib.import_module(f"ampexplore.api.script.{job}")
    asked = []
    monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: torch.device("cuda"))
    # The imitation has dynamo fill its tables, which count the devices. Torch asks NVML for that, and not CUDA.
    for name in ["is_available", "_lazy_init"] + ["device_count"] * ("cuda" not in options):
        monkeypatch.setattr(torch.cuda, name, lambda name=name: asked.append(name) or 0)
    monkeypatch.setattr(sys, "asked", asked, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("import sys\nopen('asked', 'w').write(str(sys.asked))\n")
    cli.main(["run", "train.py", *options.split()])
    assert (tmp_path / "asked").read_text() == "[]"
