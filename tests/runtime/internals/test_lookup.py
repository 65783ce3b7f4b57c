"""A private name that torch lacks fails where it is used, and not where it is imported."""

import re
from pathlib import Path

import pytest
import torch

from ampexplore.errors import TorchTooDifferent, resting_on_torch
from ampexplore.runtime import internals
from ampexplore.runtime.internals.lookup import find, private

USES = {
    "a call": lambda name: name(),
    "an attribute": lambda name: name.CPU,
    "a type": lambda name: isinstance(1, (str, name)),
}


def test_an_alias_is_torchs_own_object():
    assert private("torch._C._len_torch_dispatch_stack") is torch._C._len_torch_dispatch_stack


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("path", ["torch._C._gone", "torch._gone.name"])
def test_a_missing_name_is_refused_when_it_is_used(path, use):
    alias = private(path)
    with pytest.raises(TorchTooDifferent, match=re.escape(path)), resting_on_torch("This"):
        USES[use](alias)


def test_this_torch_has_every_name_that_has_an_alias():
    """A misspelt one would otherwise show only in the feature that uses it."""
    sources = [file.read_text(encoding="utf-8") for file in Path(internals.__file__).parent.glob("*.py")]
    paths = [path for source in sources for path in re.findall(r'private\("([\w.]+)"\)', source)]
    assert paths and all(find(path) is not None for path in paths)
