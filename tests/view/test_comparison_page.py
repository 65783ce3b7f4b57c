"""The page of a comparison, in a browser."""

from collections import OrderedDict

import torch
from pages import visit
from playwright.sync_api import expect
from torch import nn

import ampexplore as ax


class Layer(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.mix, self.slope = nn.Linear(16, 16), slope

    def forward(self, x):
        mixed = self.mix(x)  # <img src=nowhere onerror=alert(1)>
        return nn.functional.leaky_relu(mixed, self.slope)


def test_the_place_is_shown_and_a_click_shows_another(browser, tmp_path):
    a, b = (nn.Sequential(OrderedDict({"<b>first": Layer(0.1), "second": Layer(slope)})) for slope in (0.1, 0.2))
    b.load_state_dict(a.state_dict())
    x = torch.randn(8, 16)
    runs = (ax.capture(model, x, mode="no_grad") for model in (a, b))
    found = ax.compare(*runs)
    with visit(browser, found.to_html(tmp_path / "gaps.html").as_uri()) as page:
        shown = page.locator("details[open]")
        expect(shown).to_contain_text("leaky_relu in ")
        expect(shown).to_contain_text("second")
        box = page.get_by_role("img", name="The gap along the model").locator("polyline").last.bounding_box()
        page.mouse.click(box["x"] + 2, box["y"] + 2, delay=120)  # Above the curve's first point.
        expect(shown).to_contain_text("<b>first.mix")
        expect(shown.get_by_text("<img src=nowhere onerror=alert(1)>")).to_have_count(2)
