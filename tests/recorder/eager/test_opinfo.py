"""Results, inputs, gradients and RNG are bit-equal with and without observing, over torch's own samples."""

import random
import warnings

import opinfo
import pytest

import ampexplore as ax

OPERATORS = {op.full_name: op for op in opinfo.operators()}
MODES = ("train", "no_grad", "inference")
# docs/reference/limits.md lists these.
ANOTHER_PATH = {
    **dict.fromkeys(["prod", "masked.prod", "linalg.eig"], "train"),
    **dict.fromkeys(["norm.nuc", "linalg.cond", "linalg.eigvalsh", "linalg.svdvals"], "no_grad"),
}
DIFFER_BETWEEN_PLAIN_RUNS = {"linalg.lstsq", "linalg.lstsq.grad_oriented"}
EXACT = sorted(OPERATORS.keys() - ANOTHER_PATH.keys() - DIFFER_BETWEEN_PLAIN_RUNS)
ONCE_WRONG = ["chunk", "narrow", "sparse.sampled_addmm", "nn.functional.multi_head_attention_forward"]


@pytest.mark.parametrize("name", sorted({*random.Random(0).sample(EXACT, 40), *ONCE_WRONG}))
def test_a_seeded_part(name):
    assert [opinfo.differs(OPERATORS[name], mode, 2) for mode in MODES] == [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_every_operator(name):
    assert [opinfo.differs(OPERATORS[name], mode, 10) for mode in MODES] == [None] * 3


@pytest.mark.parametrize(("name", "mode"), ANOTHER_PATH.items())
def test_the_capture_says_where_torch_takes_another_path(name, mode):
    sample = opinfo.samples(OPERATORS[name], 3, requires_grad=mode == "train")[-1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run = ax.capture(opinfo.step_of(OPERATORS[name], sample, mode), autocast=False)
    assert "may take another path" in " ".join(run.notes())
