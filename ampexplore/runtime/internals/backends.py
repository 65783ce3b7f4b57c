"""What a backend of `torch.compile` is built from. Only the compiled stages import it, and so rest on it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import fx
from torch._dynamo import exc, output_graph
from torch._dynamo.backends.common import aot_autograd as aot_autograd
from torch._dynamo.utils import get_current_node as get_current_node
from torch._functorch.aot_autograd import make_boxed_func as make_boxed_func

from .hook_points import replace

# The exceptions by which dynamo steers itself. A backend must let them pass.
DYNAMOS_CONTROL_FLOW = (exc.RestartAnalysis, *output_graph.exceptions_allowed_to_be_fallback)


def keep_lines_of_exec(stack: ExitStack) -> None:
    """Until `stack` closes, dynamo's stack traces have the code of `exec` and `python -c`, which it leaves out."""
    if hidden := getattr(output_graph, "uninteresting_files", None):
        files = hidden() - {"<string>"}
        replace(stack, "torch._dynamo.output_graph.uninteresting_files", lambda: files)


def end_of(graph: fx.Graph) -> fx.Node:
    """The mark that closes a graph's ring of nodes. Its `prev` is the last node, and its `next` the first."""
    return graph._root


def source_name(placeholder: fx.Node) -> str:
    """How dynamo reached an input of its graph, such as `L['x']`."""
    name: Any = getattr(getattr(placeholder, "_dynamo_source", None), "name", placeholder.name)
    return name() if callable(name) else name
