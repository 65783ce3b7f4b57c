"""A layer that computes its weight at each call, against the same layer with that weight stored."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import ampexplore as ax

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
# How to add the norm to a layer, and how to replace it by the weight that it gives.
NORMS = {
    "parametrized": (parametrizations.weight_norm, lambda layer: parametrize.remove_parametrizations(layer, "weight")),
    "hooked": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
}


def normed_and_plain(norm, when):
    """Two models that compute the same. `when` they are converted to float16: "before", "after" or "never"."""
    add, remove = NORMS[norm]
    models = []
    for is_plain in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(add(nn.Conv1d(8, 16, 3)), nn.GELU(), nn.Conv1d(16, 8, 3))
        if when == "before":
            model.half()
        if is_plain:
            remove(model[0])
        models.append(model.half() if when == "after" else model)
    x = torch.randn(2, 8, 12)
    return *models, x if when == "never" else x.half()


def compared(normed, plain, x):
    return ax.compare(*(ax.capture(model, x, dtype="float16") for model in (normed, plain)))


@pytest.mark.parametrize("when", ["before", "after", "never"])
@pytest.mark.parametrize("norm", NORMS)
def test_weight_norm_against_its_plain_weight_is_no_difference(norm, when):
    found = compared(*normed_and_plain(norm, when))
    assert found.verdict != "differs", found
    gradients = {name for name in found.table().name.dropna() if name.startswith("the gradient of")}
    assert gradients == {f"the gradient of {name}" for name in ("0.bias", "2.weight", "2.bias")}


@pytest.mark.parametrize("when", ["after", "never"])
def test_a_plain_weight_that_lacks_the_norms_gain_differs(when):
    normed, plain, x = normed_and_plain("parametrized", when)
    normed[0].parametrizations.weight.original0.data *= 1.02
    found = compared(normed, plain, x)
    assert found.verdict == "differs" and found.places[0].module.startswith("0"), found


def test_a_renamed_weight_with_a_wrong_gradient_still_differs():
    class Port(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.kernel = nn.Parameter(layer.weight.detach().clone())

        def forward(self, x):
            return nn.functional.linear(x, 2 * self.kernel - self.kernel.detach())

    layer = nn.Linear(16, 8, bias=False)
    found = compared(layer, Port(layer), torch.randn(4, 16))
    assert (found.cause, found.places[0].phase) == ("logic", "backward"), found
