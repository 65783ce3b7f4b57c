"""The report of an op's check, in a browser."""

import torch
from pages import pick_view, viewer_of, visit
from playwright.sync_api import expect

import ampexplore as ax


def test_a_cell_opens_the_explorer_on_its_run(browser, tmp_path):
    def op(batch):
        x = batch["<b>x</b>"]
        return 2 * x if len(x) > 1 else x

    example = {"<b>x</b>": torch.randn(3)}
    check = ax.check_op(op, (example,), reference=lambda batch: 2 * batch["<b>x</b>"], compiled=False)
    with visit(browser, check.to_html(tmp_path / "check.html").as_uri()) as page:
        assert page.locator(".ax-matrix button").count() == len(check.table())
        expect(page.get_by_role("rowheader", name="batch['<b>x</b>'] [1]", exact=True)).to_be_visible()
        page.locator(".ax-matrix button.wrong").click()
        viewer = viewer_of(page)
        expect(viewer).to_contain_text("op-size")
        page.locator(".ax-matrix button[data-condition=bfloat16]").first.click()
        expect(viewer.locator(".box .pill", has_text="bf16").first).to_be_visible()
        pick_view(viewer, "flow")
        pick_view(viewer, "decomposition")
