"""Random small programs: what is recorded for each line, against what plain torch does on that line."""

import linecache

import torch
from helpers import all_same_bits, dtypes_in
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ampexplore as ax

# Every value is a 4 by 4 matrix.
FORMS = """{a} @ {b}; F.linear({a}, {b}); torch.addmm({a}, {a}, {b}); torch.einsum('ij,kj->ik', {a}, {b})
{a} + {b}; {a} * {b}.sum(); {a} / 3; {a} * torch.ones(4, dtype=torch.int64); torch.where({a} > 0, {a}, {b})
torch.cat([{a}[:2], {b}[2:]]); {a}.softmax(-1); F.layer_norm({a}, (4,)); {a}.tanh().exp(); {a}.cumsum(0); {a}.t().relu()
F.mse_loss({a}, {b}, reduction='none'); {a}.clone().add_({b}); {a}.float() + 1; {a}.to(low) * 2; {a}.detach().neg()
F.conv1d({a}[None], {b}[..., None])[0]; F.scaled_dot_product_attention({a}[None], {a}[None], {b}[None])[0] * 2"""
LINES = st.tuples(
    st.sampled_from([form.strip() for form in FORMS.replace("\n", ";").split(";")]),
    st.integers(0, 9),
    st.integers(0, 9),
    st.sampled_from([False, False, False, True]),
)
PROGRAMS = st.lists(LINES, min_size=1, max_size=6)
DTYPES = st.sampled_from([torch.float16, torch.bfloat16])


def written(lines, low):
    """The function, and the number of the line that makes each of its results."""
    source, numbers = ["def program(v0, v1, v2):"], []
    for index, (form, a, b, island) in enumerate(lines, 3):
        source += ["    with torch.autocast('cpu', enabled=False):"] * island
        source.append(f"{'    ' * (1 + island)}v{index} = " + form.format(a=f"v{a % index}", b=f"v{b % index}"))
        numbers.append(len(source))
    source.append(f"    return [{', '.join(f'v{index}' for index in range(3, len(lines) + 3))}]\n")
    text, namespace = "\n".join(source), {"torch": torch, "F": torch.nn.functional, "low": low, "__name__": __name__}
    name = f"program_{abs(hash(text))}.py"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), namespace)
    return namespace["program"], numbers


def inputs(low):
    generator = torch.Generator().manual_seed(0)
    return tuple(
        torch.randn(4, 4, generator=generator).to(d).requires_grad_() for d in (torch.float32, torch.float32, low)
    )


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
