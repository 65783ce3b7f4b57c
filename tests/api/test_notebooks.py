import ast
import re

import nbclient
import nbformat
import pytest
from helpers import TESTS
from IPython.core.inputtransformer2 import TransformerManager

NOTEBOOKS = TESTS.parent / "notebooks"


def ends_in_expression(cell):
    return isinstance(ast.parse(TransformerManager().transform_cell(cell.source)).body[-1], ast.Expr)


def is_shown(output):
    return "data" in output or output.get("name") == "stdout"


def is_error(output):
    return output.output_type == "error" or (
        output.get("name") == "stderr" and re.search("Error|Traceback", output.text)
    )


def each_notebook():
    """Those that search on a pretrained model, train, or compile several times are left to the sweep."""
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        is_slow = path.stem.endswith(("backends", "repair", "training", "formats", "ops"))
        yield pytest.param(path, id=path.name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("path", list(each_notebook()))
def test_a_notebook_runs(path, tmp_path, dot, pretrained):
    notebook = nbformat.read(path, as_version=4)
    for name in notebook.metadata.get("ampexplore", {}).get("downloads", []):
        pretrained(name)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.source for cell in cells if ends_in_expression(cell) and not any(map(is_shown, cell.outputs))] == []
    assert [output for cell in cells for output in cell.outputs if is_error(output)] == []
