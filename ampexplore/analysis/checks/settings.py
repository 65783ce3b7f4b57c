"""Says how to make a setting that has been run, in the terms of the code that has a say in it."""

from __future__ import annotations

import re

from ...model.setting import Setting
from ..words import listing
from .facts import Facts

# How a library that opens the autocast region is asked for bfloat16.
_BFLOAT16_IN = {
    "accelerate": '`mixed_precision="bf16"` in accelerate, or `bf16=True` in a Trainer\'s arguments',
    "lightning": '`precision="bf16-mixed"`',
    "pytorch_lightning": '`precision="bf16-mixed"`',
}


def advice(facts: Facts, setting: Setting) -> str:
    if setting.kind == "bfloat16":
        return _for_bfloat16(facts, setting)
    if setting.kind == "updated in float32":
        return f"Store {listing(setting.tensors or ['what this line updates'])} in float32, with any optimizer's state."
    if setting.kind == "inputs as the weights":
        return f"Convert the inputs to {setting.dtype}, which the weights are stored in."
    if setting.kind == "no anomaly detection":
        return "Turn anomaly detection off."
    what = "the weights and inputs" if setting.tensors else "the weights"
    said = f"Keep {what} in float32{_loaded_as(setting, 'float32', ': ')}."
    if setting.kind == "weights in float32 under autocast":
        said += f' Run the model under `torch.autocast("{facts.settings.rules}", torch.{setting.dtype})`.'
    return said


def change(setting: Setting) -> str:
    """As it stands in "With ..., the outputs are finite"."""
    return {
        "updated in float32": "those tensors in float32",
        "weights in float32": "float32 weights",
        "weights in float32 under autocast": "float32 weights under autocast",
        "inputs as the weights": f"{setting.dtype} inputs",
    }.get(setting.kind, setting.kind)


def _for_bfloat16(facts: Facts, setting: Setting) -> str:
    ways = []
    given = [value for node in facts.nodes for value in node.inputs if not value.producer and value.dtype == "float16"]
    if any(value.role == "parameter" for value in given):
        ways.append(_loaded_as(setting, "bfloat16", "") or "convert the model to `torch.bfloat16`")
    if inputs := [value.name for value in given if value.role == "input" and value.name]:
        ways.append(f"convert {listing(inputs)}")
    if any(node.autocast == "float16" and node.listed for node in facts.nodes):
        files = (region.site.file for region in facts.evidence.regions if region.enabled and region.site)
        packages = [found[1] for file in files if (found := re.search(r"-packages[/\\](\w+)", file))]
        way = next((_BFLOAT16_IN[package] for package in packages if package in _BFLOAT16_IN), None)
        ways.append(f"set {way}" if way else "give autocast `dtype=torch.bfloat16`")
    said = "Use bfloat16, which has float32's range, wherever the code has float16"
    return f"{said}: {', and '.join(ways)}." if ways else f"{said}."


def _loaded_as(setting: Setting, dtype: str, lead: str) -> str:
    calls = [f"`{keyword}=torch.{dtype}` to `{name}.from_pretrained`" for name, keyword in setting.loaders.items()]
    return f"{lead}pass {listing(calls)}" if calls else ""
