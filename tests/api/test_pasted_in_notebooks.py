"""The code that a notebook shows for a repair uses the notebook's own names."""

import html
import re

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

CELL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 4)
        nn.init.constant_(self.encoder.weight, 100)

    def forward(self, x):
        return self.encoder(x).softmax(-1)

def step(m, x):
    return m(x)

model, net, nets, x = Net(), Net(), [Net()], torch.full((2, 4), 300.0)
gram = lambda x: x @ x.T
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell.instance()
    shell.run_cell(f"import ampexplore as ax\n%load_ext ampexplore\n{CELL}").raise_error()
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    "capture, cured",
    [
        ("net(x)", None),
        ("net.encoder(x)", None),
        ("nets[0].forward(x)", None),
        ("step(net, x)", None),
        ("gram(x)", None),
        ("net(x) * 2", None),
        ("torch.softmax(x.abs() @ x.T, -1) + torch.mul(x.mul(0), 1).sum()", "repaired()"),
        ("torch.matmul(x, x.T)", "repaired(x, x.T)"),
        ("run = ax.capture(net.encoder, x, dtype='fp16', mode='no_grad')", "net(x)"),
    ],
)
def test_pasting_cures_what_was_captured(shell, capture, cured):
    def is_finite(expression):
        with torch.autocast("cpu", torch.float16):
            return shell.ev(expression).isfinite().all()

    with capture_output():
        line = capture if capture.startswith("run =") else f"%ampgraph --out run --dtype fp16 --mode no_grad {capture}"
        shell.run_cell(line).raise_error()
    assert not shell.ev("run").output.isfinite().all()
    shown = shell.ev("run.repair()._repr_html_()")
    shell.run_cell(html.unescape(re.findall("<pre[^>]*>(.*?)</pre>", shown, re.DOTALL)[-1])).raise_error()
    assert is_finite(cured or capture)
    assert not is_finite("model(x)") and not is_finite("torch.matmul(x, x.T)")
