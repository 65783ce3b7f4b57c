"""Checks that go wrong in each way that a real one can. Only the runner's own tests ask for them."""

import math
import os
import signal
import sys
import time
import types

from .checks import Group, Miss, need

check = Group()


def checks(target):
    return check


def process(side):
    print("what a check prints is no answer")
    return {"pid": os.getpid()}


@check()
def first(side):
    return process(side)


@check()
def raises(side):
    raise ValueError("a wrong value")


@check()
def after_an_error(side):
    return process(side)


@check()
def crashes(side):
    print("last words", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


@check()
def ends_the_context(side):
    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda, manual_seed=lambda seed: None)
    return process(side)


@check(spoils=True)
def spoils(side):
    return process(side)


@check()
def after_a_spoiler(side):
    return process(side)


@check()
def hangs(side):
    time.sleep(600)


@check()
def lacks_a_package(side):
    need("a_package_that_is_not_there")


@check(compared=True)
def agrees(side):
    return {"value": 1.0 + side.imitated / 100, "peak": math.inf, "said": side.imitated}


@check(compared=True)
def differs(side):
    return {"path": os.environ.get("AMPEXPLORE_ACCELERATOR_PATH"), "value": 1.0 + side.imitated / 10}


@check(compared=True)
def imitation_raises(side):
    assert not side.imitated, "only here"
    return {}


@check(alone=True)
def misses_a_target(side):
    raise Miss("too slow", {"time_ratio": 2.0})
