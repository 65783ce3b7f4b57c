"""What is inf or NaN in every dtype is not called an overflow."""

import pytest
import torch
import torch.nn.functional as F

import ampexplore as ax

CAUSES = {
    "a single element": lambda x: x[:1].std(0),
    "no elements": lambda x: x[x > 9].mean(),
    "fractional power of values as low as -2": lambda x: x**2.2,
    "a pole": lambda x: x.relu().lgamma(),
    "over no target": lambda x: F.cross_entropy(x, torch.tensor([-100, -100])),
    "cannot be aligned": lambda x: F.ctc_loss(x.float().log_softmax(-1), torch.tensor([1, 1]), (2,), (2,)),
    "all of its operand is negative": lambda x: F.kl_div(x, x.log_softmax(-1), reduction="sum"),
    "makes NaN of finite operands": lambda x: F.batch_norm(x, x[1], x[0]),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_the_one_that_holds_in_float64(cause):
    x = torch.tensor([[1.0, -2.0], [0.5, 3.0]])
    assert not CAUSES[cause](x.double()).isfinite().all()
    finding = ax.capture(CAUSES[cause], (x.half(),), dtype="fp16", mode="no_grad").findings[0]
    assert finding.check == "nonfinite" and cause in finding.message and "65,504" not in finding.message
