"""`ampexplore run` on unchanged scripts, with a card that holds a fifth more than the script needs."""

import json
import math
import subprocess
import sys

import pytest
import virtual

REPORT_PEAK = "\nimport torch\nprint('PEAK', torch.cuda.max_memory_allocated())\n"
LOOP = """
import torch
from torch import nn

torch.manual_seed(0)
layers = [nn.Linear(640, 640) for _ in range(6)]
model = nn.Sequential(*layers).cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-6, fused=True), torch.amp.GradScaler(init_scale=4.0)
for step in range(4):
    x = torch.randn(64, 640, device="cuda") * (3e4 if step == 2 else 1)
    with torch.autocast("cuda"):
        y = model(x / 4)
        loss = (y * y).float().mean().log()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
print("SUM", sum(weight.double().sum().item() for weight in model.parameters()))
"""


def python(folder, *words, capacity=None):
    variables = virtual.environment(capacity)
    return subprocess.run([sys.executable, *words], cwd=folder, env=variables, capture_output=True, text=True)


def after(word, text):
    return next(line.split()[1] for line in text.splitlines() if line.startswith(word))


@pytest.mark.parametrize("how", [["--watch"], pytest.param(["--step", "3"], marks=pytest.mark.slow)])
def test_a_loop_is_repaired_and_trains_on_as_it_would_have(tmp_path, how):
    (tmp_path / "train.py").write_text(LOOP + REPORT_PEAK)
    plain = python(tmp_path, "train.py").stdout
    command = ["-m", "ampexplore", "run", "train.py", "--repair", "--json", *how]
    done = python(tmp_path, *command, capacity=1.2 * int(after("PEAK", plain)))
    said = json.loads(done.stdout)
    assert said["complete"] and said["repair"]["ok"], done.stdout + done.stderr
    assert (said["step"], said["findings"][0]["check"], said["findings"][0]["line"]) == (3, "overflow", 13)
    assert after("SUM", done.stderr) == after("SUM", plain)


@pytest.mark.slow
def test_flan_t5_gets_a_fix_with_which_its_trainer_script_trains(tmp_path, pretrained):
    name = pretrained("google/flan-t5-small")
    source = (virtual.TESTS / "scripts" / "flan_t5_trainer.py").read_text()
    source = source.replace('report_to="none"', 'report_to="none", logging_steps=1, logging_nan_inf_filter=False')
    (tmp_path / "train.py").write_text(source + REPORT_PEAK)
    plain = python(tmp_path, "train.py", name).stdout
    capacity = 1.2 * int(after("PEAK", plain))
    assert not any(map(math.isfinite, losses_in(plain)))

    done = python(tmp_path, "-m", "ampexplore", "run", "train.py", "--repair", "--json", "--", name, capacity=capacity)
    said = json.loads(done.stdout)
    assert said["complete"] and said["repair"]["ok"], done.stdout + done.stderr
    assert "ampexplore: Repairing: run" in done.stderr

    (tmp_path / "train.py").write_text(source.replace("pairs = [", f"{said['repair']['code']}\npairs = [", 1))
    losses = losses_in(python(tmp_path, "train.py", name, capacity=capacity).stdout)
    assert len(losses) == 2 and all(map(math.isfinite, losses))


def losses_in(log):
    return [
        float(line.split("'loss': ")[1].split(",")[0].strip("'")) for line in log.splitlines() if "'loss': " in line
    ]
