"""Notes on the few places where torch picks its path by whether it is being observed or compiled."""

from __future__ import annotations

from ...model.graph import Stage
from ...model.op_names import FUSED_LAYERS

# Under any mode torch assumes that a gradient may be wanted, and avoids branching on values.
_FACTORISATIONS = {"_linalg_svd": "svd", "_linalg_eigh": "eigh", "linalg_eig": "eig"}
_DERIVATIVES = ("ProdBackward", "CumprodBackward", "LinalgEigBackward")


def path_notes(stage: Stage) -> list[str]:
    notes = []
    ran = {(node.op, node.call.name): node for node in stage.nodes}.values()
    rerouted: dict[str, None] = {}
    if any(node.short_op in FUSED_LAYERS for node in ran):
        notes.append(
            "A transformer layer took its fused fast path, as it does unobserved: one op whose inside "
            "cannot be seen. Compiled stages do not take that path, so their dtypes may differ."
        )
    for node in ran:
        name, asked_for = node.call.name, _FACTORISATIONS.get(node.short_op)
        if name.startswith(_DERIVATIVES) or (asked_for and not name.endswith(asked_for)):
            rerouted[name] = None
    if rerouted:
        notes.append(
            f"While observed, torch may take another path through {', '.join(rerouted)}. "
            "Dtypes are the same; the last bits of the values may differ."
        )
    return notes
