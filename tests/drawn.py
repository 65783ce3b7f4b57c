"""Holds the dtypes of the drawn rows to what a plain dispatch mode logs."""

import functools
import random
import re
from typing import NamedTuple

import torch
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ampexplore as ax
from ampexplore.view.outline import outline

PRODUCT = re.compile(r"aten\.(b?mm|addmm|convolution(_backward)?|_scaled_dot_product\w+)\.")
# By torch's own names for them: the statistics and affine weights of norms, and those of attention and losses.
ASIDE = re.compile(r"running_\w+|save_\w+|mean|rstd|weight|bias|logsumexp|log_sumexp|total_weight|attn_mask")


class Logged(NamedTuple):
    op: str
    dtype: str | None


class WorkLog(TorchDispatchMode):
    """Each op but the views, with the dtype that torch's own promotion gives its floating operands."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = dict(zip((slot.name for slot in func._schema.arguments), args, strict=False)) | (kwargs or {})
        if re.search("norm|attention|loss", func.name()):
            given = {name: item for name, item in given.items() if not ASIDE.fullmatch(name)}
        floats = [t for t in tree_leaves(given) if isinstance(t, torch.Tensor) and t.is_floating_point()]
        deciding = [t for t in floats if t.dim()] or floats
        makes_its_own = re.search(r"_to_copy|convert_element_type|copy_?$|_like|new_", func.name())
        if not floats or makes_its_own or given.get("dtype") or given.get("half_to_float"):
            dtype = next((t.dtype for t in tree_leaves(result) if isinstance(t, torch.Tensor)), None)
        else:
            dtype = functools.reduce(torch.promote_types, (t.dtype for t in deciding))
        if not (func.is_view or "_unsafe_view" in func.name() or func.namespace in ("profiler", "prim")):
            self.ops.append(Logged(str(func), dtype and str(dtype).removeprefix("torch.")))
        return result


def passes(run, stage="eager"):
    return {one.name: one.rows for one in outline(run._captured.recording, run._captured.stage(stage))}


def walk(rows):
    for row in rows:
        yield row
        yield from walk(row.children)


def check_rows(run, stage, logged):
    """`logged` has the entry of each node that is no view. Gives the phases of the rows that were checked."""
    phases = set()
    for row in (row for rows in passes(run, stage).values() for row in walk(rows) if not row.quiet):
        entries = [logged[node] for leaf in row.leaves() for node in leaf.nodes if node in logged]
        products = {entry.dtype for entry in entries if PRODUCT.match(entry.op)}
        about = (stage, row.label, row.module, entries)
        assert set(row.dtypes) <= {entry.dtype for entry in entries}, about
        assert products <= set(row.dtypes) and (not products or row.dtype in products), about
        if row.nodes:
            assert row.dtype == logged[row.main].dtype, about
            works = [node for node in row.nodes if node.kind == "op" and node.call.name != "AccumulateGrad"]
            assert not works or row.main in works, about
            phases.add(row.main.call.phase)
    return phases


def check_step(step, make_args):
    """`step` opens its own region and calls backward. Each run gets arguments of its own."""
    args = make_args()
    with WorkLog() as log:
        step(*args)
    run = ax.capture(step, make_args(), autocast=False)
    assert run.exception is None
    # A group is no op. On torch 2.11, `checkpoint` has one for the Function that saves its inputs.
    nodes = [node for node in run._captured.stage("eager").nodes if node.kind not in ("view", "group")]
    assert [node.op for node in nodes] == [entry.op for entry in log.ops]
    table = run.table().query("kind not in ('view', 'group') and op != 'aten._local_scalar_dense.default'")
    assert list(table.compute_dtype) == [entry.dtype for entry in log.ops if "_local_scalar_dense" not in entry.op]
    return check_rows(run, "eager", dict(zip(nodes, log.ops, strict=True)))


class _Runner(fx.Interpreter):
    def __init__(self, graph):
        super().__init__(graph, garbage_collect_values=False)
        self.logged = {}

    def run_node(self, node):
        with WorkLog() as log:
            result = super().run_node(node)
        self.logged[node.name] = log.ops
        return result


def _zeros_for(placeholder):
    like = placeholder.meta["val"]
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).zero_()


def check_aot(run):
    """Forward's graph runs on zeros, with the real kernels, and backward's on what that has saved."""
    phases, saved = set(), {}
    for stage in ("aot_forward", "aot_backward"):
        assert run.table(stage).attrs["status"] != "failed"
        for graph in run.fx(stage):
            runner = _Runner(graph)
            given = graph.graph.find_nodes(op="placeholder")
            runner.run(*(saved[node.name] if node.name in saved else _zeros_for(node) for node in given))
            saved = {node.name: value for node, value in runner.env.items()}
            logged = {node: entry for node in run._captured.stage(stage).nodes for entry in runner.logged[node.name]}
            phases |= check_rows(run, stage, logged)
    return phases


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


class Attend(nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return (x * self.gate).type_as(x)


def random_net(kind, seed):
    """A convolutional net or a transformer, with its input. One layer is used several times."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    if kind == "convolutional":
        x, mix = torch.randn(2, 4, 8, 8), functools.partial(nn.Conv2d, 4, 4, 3, padding=1)
        others = [lambda: nn.GroupNorm(2, 4), lambda: nn.BatchNorm2d(4), lambda: nn.ConvTranspose2d(4, 4, 1)]
        others += [nn.ReLU, lambda: nn.MaxPool2d(3, 1, 1), Gate]
    else:
        x, mix = torch.randn(2, 4, 8), functools.partial(nn.Linear, 8, 8)
        others = [lambda: nn.LayerNorm(8), lambda: nn.TransformerEncoderLayer(8, 1, 8, 0.0, batch_first=True)]
        others += [nn.GELU, Attend, Gate]
    shared = mix()
    layers = [make() for make in others] + [shared, shared, mix()]
    pick.shuffle(layers)
    recomputed = Checkpointed(mix(), others[0](), mix())
    return nn.Sequential(mix(), Skip(*layers[:2]), *layers[2:4], recomputed, *layers[4:]), x


def check_net(kind, seed, device):
    low = (torch.float16, torch.bfloat16)[seed % 2]

    def step(model, optimizer, x):
        with torch.autocast(device, low):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()

    def make_args():
        model, x = (thing.to(device) for thing in random_net(kind, seed))
        return model, torch.optim.AdamW(model.parameters()), x

    assert check_step(step, make_args) == {"forward", "recompute", "backward", "optimizer"}
