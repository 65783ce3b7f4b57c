"""The table of ops says what torch does."""

import math

import pytest
import torch
from torch import nn

import ampexplore as ax
from ampexplore.model import op_names

aten = torch.ops.aten
GROUPS = [name for name in vars(op_names) if name.isupper()]
FIRST = torch.tensor([0])
# The further arguments with which an op reads the first element of a 2 x 2 matrix.
ARGUMENTS = {
    "clone": (),
    "repeat": ([1, 2],),
    "index": ([FIRST],),
    "index_select": (0, FIRST),
    "gather": (0, FIRST[None]),
    "triu": (),
    "tril": (),
    "add": (3,),
    "sub": (3,),
    "rsub": (3,),
    "neg": (),
    "mul": (3,),
    "div": (3,),
    "_log_softmax": (1, False),
}


def first_result(name, number):
    matrix = torch.tensor([[number, 1.0], [2.0, 3.0]])
    arguments = ([matrix, matrix],) if name in ("cat", "stack") else (matrix, *ARGUMENTS[name])
    return getattr(aten, name)(*arguments).flatten()[0].item()


@pytest.mark.parametrize("group", GROUPS)
def test_every_name_is_one_of_torchs(group):
    owners = (torch, torch.Tensor) if group.endswith("_CALLS") else (aten,)
    names = set(getattr(op_names, group)) - {"getitem"}
    assert [name for name in names if not any(hasattr(owner, name) for owner in owners)] == []


@pytest.mark.parametrize("name", sorted(op_names.CARRY_MASKS - op_names.FILLS))
def test_ops_pass_on_what_the_table_says(name):
    assert math.isinf(first_result(name, -math.inf))
    assert (first_result(name, 0.0) == 0) == (name in op_names.CARRY_ZEROS)
    assert (first_result(name, 0.625) == 0.625) == (name in op_names.MOVES | op_names.TRIANGLES)


@pytest.mark.parametrize("op", sorted(op_names.HALF_SUMS_OF_CPU))
def test_a_sum_that_only_the_cpu_rounds_gets_a_note(op):
    torch.manual_seed(0)
    if op == "embedding_dense_backward":
        layer, x = nn.Embedding(2, 8).bfloat16(), torch.randint(2, (4096,))
    else:
        layer, x = nn.LayerNorm(8).bfloat16(), torch.randn(4096, 8).bfloat16()
    run = ax.capture(
        layer, x, dtype="bfloat16", autocast=False, rules="cpu", loss=lambda y: (y.float() + 9).square().mean()
    )
    (finding,) = run.diagnose()
    assert (finding.check, finding.severity) == ("accumulation-stalls", "note")
    assert run._captured.recording.by_id[finding.nodes[0]].short_op == op
