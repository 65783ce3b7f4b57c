"""A repair's code wraps the module that was captured, by a name that reaches it."""

import json
import subprocess

import pytest
import torch
from torch import nn

import ampexplore as ax
from ampexplore import cli
from ampexplore.model.repair import Alternative, Errors
from ampexplore.view.repair import _about_alternative


class Scores(nn.Linear):
    def forward(self, x):
        q = super().forward(x)
        return (q @ q.mT).softmax(-1)


class Trainer:
    def __init__(self):
        self.net = Scores(8, 8)

    def step(self, x):
        return self.net(x)


@pytest.mark.parametrize("captured", ["step", "net"])
def test_it_is_not_another_module_of_the_class(captured):
    trainer, model, x = Trainer(), Scores(8, 8), torch.randn(6, 8) * 400
    code = ax.capture(getattr(trainer, captured), x, dtype="fp16", mode="no_grad").repair().code
    exec(code, {"trainer": trainer, "model": model})
    with torch.autocast("cpu", torch.float16):
        assert trainer.step(x).isfinite().all() and model(x).isnan().any()


SCRIPT = """\
import os, torch
os.chdir(os.path.dirname(__file__))
class Scores(torch.nn.Linear):
    def forward(self, x):
        q = super().forward(x)
        return (q @ q.mT / 8).softmax(-1)
class Trainer:
    def __init__(self):
        self.nets = {"student": Scores(64, 64)}
    def fit(self):
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            self.nets["student"](torch.randn(6, 64) * 70)
torch.manual_seed(0)
model, trainer = Scores(64, 64), Trainer()
trainer.fit()
"""


def test_the_command_speaks_of_the_scripts_variables_and_of_its_own_folder(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "train.py").write_text(SCRIPT)
    cli.main(["run", "src/train.py", "--repair", "--inference", "--json"])
    said = json.loads(capfd.readouterr().out.splitlines()[-1])
    assert "(trainer.nets['student'])" in said["repair"]["code"]
    for patch in (said["findings"][0]["patch"], said["repair"]["patch"]):
        subprocess.run(["git", "apply", "--check"], input=patch.encode(), cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [(torch.inf, 0.2, "removes the inf or NaN"), (0.9, 0.2, "lessens"), (torch.inf, torch.inf, "is no cure")],
)
def test_no_cure_is_said_only_of_the_fault_that_was_found(before, after, said):
    assert said in _about_alternative(Alternative("bfloat16", False, after, None), Errors(before))
