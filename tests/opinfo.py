"""Runs torch's OpInfo samples with and without observing."""

import importlib.util
import itertools
import sys
import types
import unittest
import warnings

import torch
from helpers import all_same_bits
from torch.utils._pytree import tree_leaves, tree_map_only

import ampexplore as ax

# Their results are whatever was in memory.
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def operators():
    if "expecttest" not in sys.modules and not importlib.util.find_spec("expecttest"):
        # Torch's test utilities import it for a base class that OpInfo never uses, and a GPU's machine may lack it.
        sys.modules["expecttest"] = types.ModuleType("expecttest")
        sys.modules["expecttest"].TestCase = unittest.TestCase
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and op.name not in UNINITIALISED]


def samples(op, count, requires_grad, dtype=torch.float32):
    torch.manual_seed(0)
    found = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=requires_grad), 60))
    return found[:: max(1, len(found) // count)][:count]


def _fresh(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def step_of(op, sample, mode):
    """One function that makes its inputs, runs forward and backward, and returns all that could differ."""

    def step():
        args, kwargs = tree_map_only(torch.Tensor, _fresh, ((sample.input, *sample.args), sample.kwargs))
        inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        region = torch.autocast("cpu", dtype=torch.bfloat16)
        with torch.inference_mode(mode == "inference"), torch.set_grad_enabled(mode == "train"), region:
            output = op.op(*args, **kwargs)
        roots = [t for t in tree_leaves(output) if isinstance(t, torch.Tensor) and t.requires_grad]
        if roots and mode == "train":
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        return output, inputs, [t.grad for t in inputs if t.is_leaf], torch.get_rng_state()

    return step


def differs(op, mode, count):
    """How the first sample that observing changes differs, or None."""
    for sample in samples(op, count, requires_grad=mode == "train" and op.supports_autograd):
        step = step_of(op, sample, mode)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run = ax.capture(step, autocast=False)
            try:
                expected = step()
            except Exception as error:
                if type(run.exception) is not type(error):
                    return f"raises {error!r} unobserved, and {run.exception!r} observed"
                continue
        if run.exception:
            return f"raises {run.exception!r}"
        for part, got, wanted in zip(("output", "inputs", "gradients", "rng"), run.output, expected, strict=True):
            if not all_same_bits(got, wanted):
                return part
    return None
