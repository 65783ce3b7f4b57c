import nbclient
import nbformat
import pytest
from helpers import TESTS

NOTEBOOKS = TESTS.parent / "notebooks"


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs(path, tmp_path, dot, pretrained):
    notebook = nbformat.read(path, as_version=4)
    for name in notebook.metadata.get("ampexplore", {}).get("downloads", []):
        pretrained(name)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("data" in output for output in outputs)
    assert [output for output in outputs if "Error" in output.get("text", "")[:10] and output.name == "stderr"] == []
