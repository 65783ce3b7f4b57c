"""Plants one fault of graded size at a random line of a real architecture, and measures it with plain torch.

Each fault adds a constant to a tensor in half precision and takes it off again, which loses as many digits as the
constant is larger than the tensor's elements.
"""

import ast
import copy
import inspect
import linecache
import random
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass

import families
import torch
from torch.utils._pytree import tree_leaves

import ampexplore as ax

ARCHITECTURES = [
    *("LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM", "GPTNeoXForCausalLM", "PhiForCausalLM"),
    *("ViTForImageClassification", "T5ForConditionalGeneration", "MixtralForCausalLM", "Mamba2ForCausalLM"),
    "WhisperForConditionalGeneration",
]
KINDS = ["forward", "backward", "update"]
# What healthy models measure at most, in roundoffs.
SOUND_BAND = {"output": 2.6, "gradients": 7.5, "gradient": 27, "change": 27}
SCALE = 1024.0


class Knobs:
    """What the planted lines read. `sizes` collects the root mean squares of the tensor that is to be spoilt."""

    half, offset, sizes, rates = torch.float32, 0.0, None, None


def noted(tensor):
    if Knobs.sizes is not None and isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
        Knobs.sizes.append(float(tensor.detach().square().mean().sqrt()) if tensor.requires_grad else 0.0)
    return tensor


class Lossy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if Knobs.sizes is not None:
            Knobs.sizes.append(float(gradient.square().mean().sqrt()))
        return ((gradient.to(Knobs.half) + Knobs.offset) - Knobs.offset).to(gradient.dtype)  # culprit of backward


def update(model, victim):
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            step = weight.grad
            if Knobs.sizes is not None:  # Each weight gets a rate at which half precision does not lose its update.
                Knobs.rates[name] = float(weight.norm().clamp(min=0.1) / step.norm().clamp(min=1e-3))
                Knobs.sizes += [float(step.square().mean().sqrt())] if name == victim else []
            if name == victim:
                step = (step.to(Knobs.half) + Knobs.offset) - Knobs.offset  # culprit of update
            weight.sub_(step, alpha=Knobs.rates[name])


STATEMENTS = {
    "forward": "{0} = ((_noted({0}).to(_knobs.half) + _knobs.offset) - _knobs.offset).to({0}.dtype)",
    "backward": "{0} = _lossy.apply({0})",
}


@dataclass
class Outcome:
    """`counts`: plain torch shows the worst result at 3 times its error without the fault, and beyond the band."""

    description: str
    counts: bool
    is_first: bool = False
    severity: str = ""


def try_one(seed):
    choose = random.Random(seed)
    name, kind = choose.choice(ARCHITECTURES), KINDS[seed % 3]
    dtype, has_half_weights = choose.choice([torch.bfloat16, torch.float16]), choose.random() < 0.5
    torch.manual_seed(seed)
    model, batch = families.build(name, dtype if has_half_weights else torch.float32)
    model.eval()  # Plain torch would draw other dropout masks in each dtype.
    victim = choose.choice([key for key, weight in model.named_parameters() if weight.dim() > 1])
    step = Step(batch, dtype, not has_half_weights, victim if kind == "update" else None)
    description = f"seed {seed}: {kind} of {name} in {dtype}, {'half' if has_half_weights else 'float32'} weights"
    with _planted(model, kind, choose) as place:
        Knobs.half, Knobs.offset, Knobs.sizes, Knobs.rates = torch.float32, 0.0, [], {}
        try:
            exact = step.results(copy.deepcopy(model).float(), in_float32=True)
        except (AttributeError, TypeError, RuntimeError):  # The variable holds no tensor, or one that must stay as is.
            return Outcome(description, False)
        finally:
            sizes, Knobs.sizes = Knobs.sizes, None
        if not (sizes and 0 < max(sizes) < 60):
            return Outcome(description, False)
        Knobs.half = dtype
        sound = _errors(step.results(copy.deepcopy(model)), exact, dtype)
        Knobs.offset = max(sizes) * 2 ** choose.uniform(3, 10)
        faulty = _errors(step.results(copy.deepcopy(model)), exact, dtype)
        # A gradient that is zero but for rounding is far off with no fault.
        judged = [key for key in faulty if sound[key] * torch.finfo(dtype).eps / 2 < 0.5]
        worst = max(judged, key=lambda key: faulty[key] / SOUND_BAND[key[0]])
        description += f"; {' '.join(worst)} goes from {sound[worst]:.1f} to {faulty[worst]:.1f} roundoffs"
        if not max(3 * sound[worst], SOUND_BAND[worst[0]]) <= faulty[worst] < torch.inf:
            return Outcome(description, False)
        found = ax.capture(lambda: step(model), dtype=dtype, autocast=False).diagnose()
    if not found:
        return Outcome(f"{description}; no finding", True)
    first = found[0]
    description += f"; wanted line {place[1]}, got {first.severity} {first.check} at {first.line}: {first.message}"
    return Outcome(description, True, (first.file, first.line) == place, first.severity)


@dataclass
class Step:
    """Forward and backward under a static loss scale, and SGD by hand if a weight is the `victim`."""

    batch: dict
    dtype: torch.dtype
    autocast: bool
    victim: str | None

    def __call__(self, model, in_float32=False):
        batch = {
            key: part.float() if in_float32 and part.is_floating_point() else part for key, part in self.batch.items()
        }
        with torch.autocast("cpu", self.dtype, enabled=self.autocast and not in_float32):
            output = model(**batch)
        (output.loss * SCALE).backward()
        if self.victim:
            with torch.no_grad():
                update(model, self.victim)
        return output.loss.detach(), output.logits.detach()

    def results(self, model, in_float32=False):
        before = {name: weight.detach().double() for name, weight in model.named_parameters()}
        found = {("output", str(index)): part for index, part in enumerate(tree_leaves(self(model, in_float32)))}
        trained = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
        found |= {("gradient", name): weight.grad for name, weight in trained.items()}
        found["gradients", "together"] = torch.cat([weight.grad.flatten() for weight in trained.values()])
        if self.victim:
            found |= {("change", name): weight.detach().double() - before[name] for name, weight in trained.items()}
        return found


def _errors(results, exact, dtype):
    """In roundoffs."""
    roundoff = torch.finfo(dtype).eps / 2
    errors = {}
    for key, wanted in exact.items():
        if key in results and wanted.any():
            error = (results[key].double() - wanted.double()).norm() / wanted.double().norm() / roundoff
            errors[key] = float(error.nan_to_num(torch.inf))
    return errors


@contextmanager
def _planted(model, kind, choose):
    """Gives the file and the line of the fault."""
    own_lines = inspect.getsource(inspect.getmodule(Lossy)).splitlines()
    marked = [number for number, line in enumerate(own_lines, 1) if line.endswith(f"# culprit of {kind}")]
    if kind == "update":
        yield __file__, marked[0]
        return
    function, lines, assignment = choose.choice(list(_assignments(model)))
    statement = STATEMENTS[kind].format(assignment.targets[0].id)
    lines = [
        *lines[: assignment.end_lineno],
        " " * assignment.col_offset + statement + "\n",
        *lines[assignment.end_lineno :],
    ]
    file = f"planted_{choose.getrandbits(32)}.py"
    linecache.cache[file] = (0, None, lines, file)
    module_code, original = compile("".join(lines), file, "exec"), function.__code__
    function.__code__ = next(code for code in module_code.co_consts if getattr(code, "co_name", "") == "forward")
    function.__globals__.update(_knobs=Knobs, _noted=noted, _lossy=Lossy)
    try:
        yield (__file__, marked[0]) if marked else (file, assignment.end_lineno + 1)
    finally:
        function.__code__ = original


def _assignments(model):
    """Each statement of the architecture's own `forward` methods that gives a variable the result of a computation."""
    kinds = dict.fromkeys(type(module) for module in model.modules() if "transformers" in type(module).__module__)
    for function in dict.fromkeys(inspect.unwrap(kind.forward) for kind in kinds):
        if function.__closure__ or function.__name__ != "forward":
            continue
        lines = textwrap.dedent(inspect.getsource(function)).splitlines(keepends=True)
        for node in ast.walk(ast.parse("".join(lines))):
            is_plain = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
            if is_plain and isinstance(node.value, (ast.Call, ast.BinOp)):
                yield function, lines, node
