"""Says what keeps mixed precision from saving time and memory in one step, from its counts alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ..model.dtypes import HALVES, bits, is_float
from ..model.graph import WEIGHT_ROLES, Node
from ..model.op_names import PLAIN_PRODUCTS
from .casts import why_wide
from .compute import ran_in
from .cost import Cost, StepCost, is_conversion, runs_a_kernel
from .words import count, flops, listing, percent, size

LARGE_SHARE = 0.1  # Of the FLOPs. With tensor cores, this much in float32 can take as long as all the rest.
_ALIGNMENT = 8
# A data-centre GPU gets through about this much in the few microseconds that it takes to launch a kernel.
_FLOPS_PER_LAUNCH, _BYTES_PER_LAUNCH = 1e9, 2**22


@dataclass(slots=True)
class Reason:
    """A `claim` with its figure, the `detail` behind it, and the `node` that shows it best."""

    topic: str
    claim: str
    detail: str = ""
    node: Node | None = None


def reasons(step: StepCost) -> list[Reason]:
    """The FLOPs come first, then the traffic, the launches and the memory."""
    found = [_flops(step), _alignment(step), _traffic(step), _launches(step), _memory(step)]
    return [reason for reason in found if reason]


def headline(step: StepCost) -> str:
    total, share = step.total, step.half_flop_share
    if not total.written:
        return "No op wrote a tensor"
    counted = "counted FLOPs" if step.uncounted else "FLOPs"
    if share is not None and 1 - share >= LARGE_SHARE:
        return f"{percent(1 - share)} of the {counted} run in {_widest(total.flops)}"
    overhead = percent((total.casts.total() + _wide_writes(total)) / total.written.total())
    wide = _wide_results(total)
    if share is None:
        return f"Casts and {wide} results are {overhead} of the bytes written"
    return (
        f"{_share(share)} of the {counted} run in low precision; casts and {wide} are {overhead} of the bytes written"
    )


def _flops(step: StepCost) -> Reason | None:
    total, share = step.total.flops, step.half_flop_share
    if share is None:
        claim = "No FLOPs of matrix products, convolutions or attention were counted."
        return Reason("FLOPs", claim, "Those are the ops that autocast speeds up.") if step.stage.has_flops else None
    if not _wide(total):
        products = "counted products" if step.uncounted else "matrix products"
        unknown = f"The FLOPs of {listing(step.uncounted)} are unknown." if step.uncounted else ""
        return Reason("FLOPs", f"All {flops(total.total())} of {products} run in {' and '.join(total)}.", unknown)
    node, most = _costliest_line(step, lambda cost: _wide(cost.flops))
    claim = f"{percent(1 - share)} of the {flops(total.total())} run in {_widest(total)}."
    detail = (
        f"{_at(step, node)} has {percent(most / total.total())} of them all, because {why_wide(node, step.recording)}"
    )
    return Reason("FLOPs", claim, detail + " It runs as TF32." * (node.math_mode == "tf32"), node)


def _alignment(step: StepCost) -> Reason | None:
    """Only forward's right-hand operand is looked at. Its sizes are those of the model, which the user can pad."""
    if step.recording.settings.rules != "cuda":
        return None
    products = [node for node in step.stage.nodes if node.flops and node.call.phase == "forward"]
    odd = [node for node in products if _odd_size(node)]
    share = sum(node.flops or 0 for node in odd) / sum(node.flops or 0 for node in products) if odd else 0
    if share < LARGE_SHARE:
        return None
    node = max(odd, key=lambda node: node.flops or 0)
    return Reason(
        "Shapes",
        f"{percent(share)} of forward's FLOPs have a size that is no multiple of {_ALIGNMENT}.",
        f"{_at(step, node)} has {_odd_size(node):,}. CUDA's fastest half-precision kernels need such multiples.",
        node,
    )


def _odd_size(node: Node) -> int | None:
    if node.short_op not in PLAIN_PRODUCTS or ran_in(node) not in HALVES:
        return None
    return next((n for n in node.inputs[-1].shape[-2:] if isinstance(n, int) and n % _ALIGNMENT), None)


def _traffic(step: StepCost) -> Reason | None:
    total, written = step.total, step.total.written.total()
    casts, wide = total.casts.total(), _wide_writes(total)
    if not casts and not wide:
        return None
    claim = f"Of {size(written)} written, casts are {percent(casts / written)}"
    claim += f" and other {_wide_results(total)} results {percent(wide / written)}."
    details: list[str] = []
    node = None
    if for_weights := _weight_casts(step):
        details.append(
            f"{percent(for_weights / casts)} of the casts' bytes are weights and their gradients, which cost the same "
            "for any size of batch."
        )
    in_optimizer = sum(_wide_writes(cost) for where, cost in step.sites.items() if where.phase == "optimizer")
    if in_optimizer > wide / 2:
        details.append(f"The optimizer, which autocast leaves as it is, writes {size(in_optimizer)}.")
    elif wide:
        node, most = _costliest_line(step, _wide_writes)
        details.append(f"{_at(step, node)} writes the most {_wide_results(total)}, {size(most)}.")
    return Reason("Traffic", claim, " ".join(details), node)


def _weight_casts(step: StepCost) -> int:
    """The bytes that the casts of weights write, with the casts that take their gradients back."""
    recording, nbytes = step.recording, 0
    for node in filter(is_conversion, step.stage.nodes):
        cast = recording.by_id.get(node.forward_id or "", node)
        if is_conversion(cast) and recording.origin(cast.inputs[-1]).role in WEIGHT_ROLES:
            nbytes += node.outputs[0].nbytes or 0
    return nbytes


def _launches(step: StepCost) -> Reason | None:
    """The optimizer is left out, since the number of its ops depends on the device."""
    kernels = [node for node in step.stage.nodes if runs_a_kernel(node) and node.call.phase != "optimizer"]
    if not (casts := sum(map(is_conversion, kernels))):
        return None
    costs = [cost for where, cost in step.sites.items() if where.phase != "optimizer"]
    mean_flops = sum(cost.flops.total() for cost in costs) / len(kernels)
    mean_bytes = sum(cost.written.total() for cost in costs) / len(kernels)
    claim = f"{casts:,} of the model's {count(len(kernels), 'op')} are casts."
    if not step.stage.has_flops:
        return Reason("Launches", claim)
    detail = f"The average op has {flops(mean_flops)} and writes {size(mean_bytes)}."
    if mean_flops < _FLOPS_PER_LAUNCH and mean_bytes < _BYTES_PER_LAUNCH:
        detail += " On a GPU, an op this small may take longer to launch than to run, in any dtype."
    return Reason("Launches", claim, detail)


def _memory(step: StepCost) -> Reason | None:
    saved, in_float32 = step.total.saved, step.saved_in_float32
    if not saved:
        return None
    claim = f"Backward keeps {size(saved.total())}"
    claim += "." if in_float32 is None else f", where the same ops in float32 would keep {size(in_float32)}."
    details: list[str] = []
    node = None
    weights = {value.name for node in step.stage.nodes for value in node.inputs if value.role in WEIGHT_ROLES}
    if copies := sum(kept.nbytes for kept in step.kept if kept.name in weights):
        details.append(f"{size(copies)} are cast copies of weights.")
    if wide := _wide(saved):
        node, most = _costliest_line(step, lambda cost: _wide(cost.saved))
        details.append(f"{size(wide)} are still {_widest(saved)}, and {_at(step, node)} keeps {size(most)} of that.")
    return Reason("Memory", claim, " ".join(details), node)


def _costliest_line(step: StepCost, amount_of: Callable[[Cost], int]) -> tuple[Node, int]:
    """The call that has the most, over all its layers and phases: the node of its largest part, and the sum."""
    lines: Counter[object] = Counter()
    for where, cost in step.sites.items():
        lines[where.site, where.call] += amount_of(cost)
    ((line, most),) = lines.most_common(1)
    parts = [where for where, cost in step.sites.items() if (where.site, where.call) == line and amount_of(cost)]
    shown = max(parts, key=lambda where: (where.phase == "forward", amount_of(step.sites[where])))
    return step.mains[shown], most


def _at(step: StepCost, node: Node) -> str:
    call = next((where.call for where, main in step.mains.items() if main is node), node.call.name)
    return f"`{call}`" + (f" at {step.recording.place(node.call.site)}" if node.call.site else "")


def _wide(amounts: Counter[str]) -> int:
    return sum(amount for dtype, amount in amounts.items() if is_float(dtype) and bits(dtype) > 16)


def _wide_writes(cost: Cost) -> int:
    return _wide(cost.written) - _wide(cost.casts)


def _wide_results(cost: Cost) -> str:
    """The names of the wide dtypes that ops other than casts write."""
    return _widest(cost.written - cost.casts) or "float32"


def _widest(amounts: Counter[str]) -> str:
    return " or ".join(dtype for dtype, _ in amounts.most_common() if is_float(dtype) and bits(dtype) > 16)


def _share(share: float) -> str:
    """It never rounds up to all."""
    return "All" if share == 1 else percent(min(share, 0.99))
