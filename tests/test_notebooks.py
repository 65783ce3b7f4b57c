from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"


def _case(path):
    is_slow = nbformat.read(path, as_version=4).metadata.get("ampexplore", {}).get("slow")
    return pytest.param(path, id=path.name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("path", map(_case, sorted(NOTEBOOKS.glob("*.ipynb"))))
def test_a_notebook_runs(path, tmp_path, dot):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("data" in output for output in outputs)
    assert [output for output in outputs if "Error" in output.get("text", "")[:10] and output.name == "stderr"] == []
