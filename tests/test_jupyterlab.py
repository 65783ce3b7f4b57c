"""The magic and the widget in a real JupyterLab, and the notebooks in a real kernel."""

from pathlib import Path

import nbclient
import nbformat
import pytest
from lab import evaluate, running_notebook
from pages import check_every_stage
from playwright.sync_api import expect

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
NARROW = "tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=3, n_embd=16, n_head=2, vocab_size=200))"
SLOW_STAGE = 600_000


def gpt2_cells(model):
    setup = f"import torch, transformers as tf\nmodel = {model}.train()\nids = torch.arange(100, 108)[None]"
    return f"%load_ext ampexplore\n{setup}", "%ampgraph --dtype bf16 model(ids, labels=ids)"


def see_five_stages(browser, folder, model):
    with running_notebook(browser, folder, *gpt2_cells(model)) as page:
        page.wait_for_selector("[data-ready=eager]", timeout=SLOW_STAGE)
        viewer = page.locator(".ampexplore")
        viewer.locator("[data-stage=dynamo]").click()
        expect(viewer.get_by_role("status")).to_contain_text("tracing", timeout=60_000)
        check_every_stage(viewer, SLOW_STAGE)


def test_five_stages_of_a_narrow_gpt2(browser, tmp_path):
    see_five_stages(browser, tmp_path, NARROW)


@pytest.mark.slow
def test_five_stages_of_pretrained_gpt2(browser, tmp_path, pretrained_gpt2):
    see_five_stages(browser, tmp_path, f"tf.AutoModelForCausalLM.from_pretrained({pretrained_gpt2!r})")


def test_selection_goes_both_ways_and_cells_show_their_source(browser, tmp_path):
    cells = (
        "%load_ext ampexplore\nimport threading, torch, ampexplore as ax\nthreads = set()\n"
        "def square(a):\n    note()\n    return (a @ a).float()\n"
        "note = torch.compiler.disable(lambda: threads.add(threading.current_thread().name))",
        "explorer = ax.capture(square, torch.ones(2, 2)).explore()\nexplorer",
    )
    with running_notebook(browser, tmp_path, *cells) as page:
        page.wait_for_selector("[data-ready]", timeout=120_000)
        viewer = page.locator(".ampexplore")
        viewer.locator(".box", has_text="matmul").click()
        expect(viewer.locator("aside .source")).to_contain_text("In[1]:6")
        expect(viewer.locator("aside .source .here")).to_contain_text("return (a @ a).float()")

        before = page.locator(".jp-Cell").count()
        page.keyboard.press("b")  # JupyterLab's shortcut for a new cell.
        viewer.locator("[data-stage=dynamo]").click()
        page.wait_for_selector("[data-ready=dynamo]", timeout=120_000)
        assert page.locator(".jp-Cell").count() == before
        assert evaluate(page, "explorer.selected, threads") == "('e2', {'MainThread'})"

        evaluate(page, "setattr(explorer, 'selected', 'e3')")
        expect(viewer.locator(".box.selected")).to_contain_text("float")


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs(path, tmp_path, dot):
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in outputs)
    assert [output for output in outputs if "Error" in output.get("text", "")[:10] and output.name == "stderr"] == []
