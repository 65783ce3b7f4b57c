"""Over torch's OpInfo ops in bfloat16, `decompose` never crashes and every level returns eager's dtypes."""

import random
import warnings

import opinfo
import pytest
import torch
from helpers import dtypes_in, rows

import ampexplore as ax

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

OPERATORS = {
    op.full_name: op
    for op in op_db
    if torch.bfloat16 in op.supported_dtypes("cpu") and not op.name.startswith("jiterator")  # Those need a GPU.
}
# docs/tasks/decomposition.md lists these, with the levels at which the dtypes are not eager's.
EXCEPTIONS = {
    "bucketize": {"prims"},
    "nn.functional.scaled_dot_product_attention": {"core", "prims"},
    "put": {"core", "inductor", "prims"},
}


def departures(op):
    """The levels at which a sample's results are unknown, or have other dtypes than in eager."""
    found = set()
    requires_grad = op.supports_autograd and torch.bfloat16 in op.supported_backward_dtypes("cpu")
    for sample in opinfo.samples(op, 2, requires_grad, torch.bfloat16):
        args = (sample.input, *sample.args)
        tree = ax.decompose(op.op, args, sample.kwargs, dtype="bfloat16")
        assert repr(tree) and tree._repr_html_()
        with torch.autocast("cpu", torch.bfloat16):
            eager = dtypes_in(op.op(*args, **sample.kwargs))
        table = tree.table()
        calls = rows(table, level="call")
        assert not any("could not be decomposed" in call.why for call in calls)
        if len(calls) == 1:
            assert calls[0].out_dtypes == eager
        else:  # The sample's function is several calls, of which any may give a result.
            assert set(eager) <= {dtype for call in calls for dtype in call.out_dtypes}
        below = table[~table.level.isin(["call", "aten"])]
        found |= {row.level for row in below.itertuples() if row.returns != table.out_dtypes[row.parent]}
    return found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted({*random.Random(0).sample(sorted(OPERATORS), 40), *EXCEPTIONS}))
def test_a_seeded_part(name):
    assert departures(OPERATORS[name]) == EXCEPTIONS.get(name, set())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator(name):
    assert departures(OPERATORS[name]) == EXCEPTIONS.get(name, set())
