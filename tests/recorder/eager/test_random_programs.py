"""Random small programs: what is recorded for each line, against what plain torch does on that line."""

import torch
from helpers import all_same_bits, dtypes_in
from hypothesis import example, given, settings
from hypothesis import strategies as st
from random_programs import DTYPES, PROGRAMS, inputs, written

import ampexplore as ax


def plainly(program, args, low):
    try:
        with torch.autocast("cpu", low):
            results = program(*args)
        if sums := [result.float().sum() for result in results if result.requires_grad]:
            torch.autograd.grad(sums, args, allow_unused=True)
        return results, None
    except RuntimeError as error:
        return None, error


def dtype_by_line(table, numbers):
    forward = table[(table.phase == "forward") & (table.kind != "placeholder")]
    return tuple(forward[forward.line == number].out_dtypes.iloc[-1][0] for number in numbers)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(PROGRAMS, DTYPES, st.sampled_from(["train", "no_grad", "inference"]))
@example([("F.mse_loss({a}, {b}, reduction='none')", 0, 2, True)], torch.float16, "train")  # Fails in backward.
def test_eager_dtypes_and_values_are_those_of_plain_torch(lines, low, mode):
    program, numbers = written(lines, low)
    args = inputs(low)
    with {"train": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}[mode]():
        expected, error = plainly(program, args, low)
    run = ax.capture(program, args, dtype=low, mode=mode)
    assert str(run.exception) == str(error)
    if error is None:
        assert all_same_bits(run.output, expected)
        assert dtype_by_line(run.table(), numbers) == dtypes_in(expected)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(PROGRAMS.filter(lambda lines: len(lines) > 2), DTYPES)
def test_the_stages_agree(lines, low):
    program, numbers = written([(form, a, b, island and "@" not in form) for form, a, b, island in lines], low)
    expected, error = plainly(program, inputs(low), low)
    run = ax.capture(program, inputs(low), dtype=low)
    assert (run.exception is None) == (error is None)
    for stage in ("dynamo", "aot_forward", "aot_inference") if error is None else ():
        assert dtype_by_line(run.table(stage), numbers) == dtypes_in(expected), stage
