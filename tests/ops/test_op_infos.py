"""Torch's own operators against their references from `torch._refs`. tests/on_device has the same for `cuda`."""

import pytest
from op_infos import assert_no_false_alarm


@pytest.mark.slow
def test_no_false_alarm_on_torchs_operators():
    assert assert_no_false_alarm("cpu", every=2) >= 100
