"""The rows' dtypes under CUDA's own autocast."""

import pytest
from drawn import check_net


@pytest.mark.parametrize("kind", ["convolutional", "transformer"])
@pytest.mark.parametrize("seed", range(2))
def test_each_row_has_the_dtype_that_a_plain_log_shows(kind, seed):
    check_net(kind, seed, "cuda")
