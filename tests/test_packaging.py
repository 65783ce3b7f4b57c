"""The package as users install it. Its dependencies are borrowed from this environment."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import require

ROOT = Path(__file__).parent.parent
MAGIC = """
from IPython.core.interactiveshell import InteractiveShell
import ampexplore
cell = "%load_ext ampexplore\\nimport torch\\n%ampgraph --html magic.html torch.nn.Linear(2, 2)(torch.ones(2, 2))"
InteractiveShell.instance().run_cell(cell).raise_error()
print(ampexplore.__file__)
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_and_the_magic(source, tmp_path):
    require((ROOT / ".git").exists(), "a git checkout")
    site = tmp_path / "site"

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", wanted)
        (wanted,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wanted)
    assert "aot_backward" in run(site / "bin" / "ampexplore", "demo")
    assert str(site) in run(sys.executable, "-c", MAGIC)
    assert all(
        "attachShadow" in (tmp_path / name).read_text("utf-8") for name in ("ampexplore-demo.html", "magic.html")
    )
