"""How many FLOPs `plan()` makes cheap, beside the rule of thumb that keeps the head and the outer blocks."""

from __future__ import annotations

import re

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import ampexplore as ax

_TOKENS = 64
_TEXTS = (
    "The river rose all through the night, and by morning the low road to the mill was under water. The farmers who "
    "had meant to bring their grain to market turned their carts around and went home, where they spent the day "
    "mending fences and arguing about whether the new bridge would ever be built. Nobody thought that the council "
    "would find the money before the next election.",
    "To make the bread, stir the yeast into warm water and leave it for ten minutes. Add the flour and the salt, and "
    "knead the dough until it is smooth and no longer sticks to your hands. Let it rise in a covered bowl for two "
    "hours, then shape it into a loaf and bake it in a hot oven until the crust is brown and it sounds hollow.",
    "A computer stores each number with a fixed count of bits, so most results have to be rounded. The error of one "
    "operation is tiny, but a long calculation can add up millions of them, and a subtraction of two close values can "
    "bring them to the front. Engineers therefore test their programs against a slower version that keeps more digits "
    "than they need in practice.",
)


def _rule_of_thumb(run: ax.Capture, layers: list[str], format: str, tolerance: float) -> float:
    """Keeps ever more blocks at each end, until the rest is within the tolerance."""
    blocks = {path: int(found[1]) for path in layers if (found := re.search(r"\.(\d+)\.", path))}
    count = max(blocks.values()) + 1
    for kept in range((count + 1) // 2):
        tried = run.what_if({path: format for path, block in blocks.items() if kept <= block < count - kept})
        if tried.rel_error <= tolerance:
            return tried.flop_share[format]
    return 0.0


def _planned(name: str, auto: type, tolerance: float, aim: float) -> str:
    model, tokenizer = auto.from_pretrained(name, dtype=torch.float32).eval(), AutoTokenizer.from_pretrained(name)
    first, *others = (tokenizer(text, return_tensors="pt").input_ids[:, :_TOKENS] for text in _TEXTS)
    assert {ids.shape[1] for ids in (first, *others)} == {_TOKENS}

    def logits(ids: torch.Tensor) -> torch.Tensor:
        return model(ids).logits

    def error_on(plan: ax.Plan, ids: torch.Tensor) -> float:
        with torch.no_grad():
            exact = logits(ids)
            with plan.apply():
                return float((logits(ids) - exact).norm() / exact.norm())

    run = ax.capture(logits, first, autocast=False, mode="no_grad")
    plan, checked = run.plan(["nvfp4"], tolerance=tolerance), run.plan(["nvfp4"], tolerance=tolerance, inputs=others)
    assert plan.ok
    assert checked.ok
    rule = _rule_of_thumb(run, list(plan.table().module), "nvfp4", tolerance)
    return (
        f"within {tolerance}: {plan.flop_share['nvfp4']:.0%} of the FLOPs in nvfp4 (aim {aim:.0%}, rule of thumb "
        f"{rule:.0%}), at {plan.rel_error:.3f} in {plan.runs} runs, and {max(error_on(plan, x) for x in others):.3f} "
        f"on two other texts; with those as inputs, {checked.flop_share['nvfp4']:.0%} in {checked.runs} runs, at "
        + ", ".join(f"{error_on(checked, ids):.3f}" for ids in (first, *others))
    )


BENCHMARKS = {
    "plan_distilbert": lambda: _planned("distilbert/distilbert-base-uncased", AutoModelForMaskedLM, 0.08, 0.75),
    "plan_smollm2": lambda: _planned("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, 0.2, 0.35),
}
