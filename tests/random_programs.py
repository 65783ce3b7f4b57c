"""Random small programs of matrix products, promotions, casts and islands without autocast."""

import linecache

import torch
from hypothesis import strategies as st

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
