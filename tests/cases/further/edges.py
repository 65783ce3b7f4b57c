"""Faults that stand close to a healthy program, or to another fault."""
import math
import torch
import torch.nn.functional as F
from torch import nn
from torch.amp import custom_bwd, custom_fwd
from torch.utils.checkpoint import checkpoint
from programs import case

@case("dtype-mismatch", "bfloat16", "train", autocast=False)
def region_inside_forward(fixed):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            with torch.autocast("cpu"):
                return x @ w

        @staticmethod
        def backward(ctx, g):  # culprit
            with torch.autocast("cpu", enabled=fixed):
                return g @ ctx.saved_tensors[0].T, None  # culprit
    return Product.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(4, 4))

@case("dtype-mismatch", "bfloat16", "train")
def decorated_backward_scatters(fixed):
    class Gather(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu")
        def forward(ctx, x, w, rows):
            ctx.save_for_backward(x, w, rows)
            return x[rows] @ w

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            x, w, rows = ctx.saved_tensors
            part = g @ w.T
            return torch.zeros_like(x).index_add_(0, rows, part.float() if fixed else part), None, None  # culprit
    return Gather.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(4, 4), torch.tensor([0, 0, 2]))

@case("function-wrong-device", "float16", "train", rules="cuda")
def decorators_for_another_accelerator(fixed):
    class Exp(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cuda" if fixed else "xpu", cast_inputs=torch.float32)  # culprit
        def forward(ctx, x):
            return x * x

        @staticmethod
        def backward(ctx, g):
            return g
    fc = nn.Linear(4, 4)
    return lambda x: Exp.apply(fc(x)), (torch.randn(3, 4) * 900,)

@case("precision-exception", "bfloat16", "train")
def check_that_compares_dtypes(fixed):
    fc = nn.Linear(4, 4)
    def run(x):
        y = fc(x)
        torch.testing.assert_close(y.float() if fixed else y, y.float())  # culprit
        return y
    return run, (torch.randn(3, 4),)

@case("dtype-mismatch", "bfloat16", "train")
def hook_runs_in_backward(fixed):
    fc, projection = nn.Linear(4, 4), torch.randn(4, 4)
    def run(x):
        h = fc(x)
        h.register_hook(lambda g: g @ (projection.to(g.dtype) if fixed else projection))  # culprit
        return h.tanh()
    return run, (torch.randn(3, 4),)

@case("dtype-mismatch", "float16", "train", rules="cuda")
def bfloat16_meets_float16_in_a_promoting_op(fixed):
    fc = nn.Linear(4, 4)
    def run(x, other):
        h = fc(x)
        return torch.addcmul(h, h, other.half() if fixed else other)  # culprit
    return run, (torch.randn(3, 4), torch.randn(3, 4).bfloat16())

@case("float64-operand", "bfloat16", "train")
def float64_by_promotion(fixed):
    first, second = nn.Linear(4, 4), nn.Linear(4, 2)
    def run(x, mean):
        h = first(x) - (mean.float() if fixed else mean)  # culprit
        return second(h.relu())  # culprit
    return run, (torch.randn(3, 4), torch.randn(4, dtype=torch.float64))

@case("in-place-or-out", "bfloat16")
def float32_buffer_for_a_half_product(fixed):
    fc = nn.Linear(4, 4)
    def run(x):
        h = fc(x)
        out = torch.empty(3, 3, dtype=h.dtype if fixed else None)  # culprit
        return torch.matmul(h, h.T, out=out)  # culprit
    return run, (torch.randn(3, 4),)

@case("half-outside-autocast", "float16", autocast=False)
def norm_of_a_half_model(fixed):
    norm = nn.LayerNorm(4).half()
    def run(x):
        return norm(x if fixed else x.float())  # culprit
    return run, (torch.randn(3, 4).half(),)

@case("overflow", "float16")
def overflow_beside_a_mask(fixed):
    def run(q, mask):
        with torch.autocast("cpu", enabled=not fixed):
            scores = torch.baddbmm(mask, q, q.mT)  # culprit
        return scores.softmax(-1)
    return run, (torch.randn(1, 4, 8) * 150, torch.full((4, 4), -math.inf).triu(1))

@case("overflow", "float16")
def overflow_written_into_a_buffer(fixed):
    fc = nn.Linear(4, 4)
    def run(x):
        out = torch.empty(3, 4, dtype=torch.float32 if fixed else torch.float16)  # culprit
        for row in range(3):
            out[row] = fc(x[row]).float().exp()  # culprit
        return out / out.sum(-1, keepdim=True)
    return run, (torch.randn(3, 4) * torch.tensor([[30.0], [1], [1]]),)

@case("overflow", "float16")
def in_place_total_overflows(fixed):
    fc = nn.Linear(4, 4)
    def run(x):
        total = torch.zeros(4, dtype=torch.float32 if fixed else torch.float16)  # culprit
        for row in x:
            total += fc(row).abs()  # culprit
        return (total / len(x)).tolist()
    return run, (torch.randn(40, 4) * 9000,)

@case("overflow", "float16")
def norm_overflows_and_gives_zeros(fixed):
    fc = nn.Linear(8, 256)
    def run(x):
        h = fc(x)
        return F.normalize(h.float() if fixed else h, dim=-1)  # culprit
    return run, (torch.randn(4, 8) * 1.2e4,)

@case("overflow", "float16")
def best_of_several_infinities(fixed):
    fc = nn.Linear(8, 8)
    def run(x, keys):
        h = fc(x).float() if fixed else fc(x)
        distances = (h[:, None] - keys.to(h.dtype)).square().sum(-1)  # culprit
        return distances.argmin(-1)
    return run, (torch.randn(30, 8) * 300, torch.randn(6, 8) * 300)

@case("overflow", "float16", "train", autocast=False)
def gradient_norm_by_hand(fixed):
    weight = nn.Parameter(torch.randn(64).half())
    def run(x):
        (weight * x).float().sum().backward()
        grad = weight.grad.float() if fixed else weight.grad
        norm = (grad**2).sum().sqrt()  # culprit
        weight.grad.mul_((1 / (norm + 1e-3)).clamp(max=1))
        return weight.grad.clone()
    return run, (torch.randn(64).half() * 100,)

@case("overflow", "bfloat16")
def float8_without_a_scale(fixed):
    def run(x):
        scale = x.abs().max() / 1e4 if fixed else 1.0
        return (x / scale).to(torch.float8_e5m2).float() * scale  # culprit
    return run, (torch.randn(8) * 1e5,)

@case("eps-lost", "bfloat16", "train")
def probability_plus_eps_is_one(fixed):
    fc = nn.Linear(8, 1)
    def run(x):
        p = (fc(x).float() if fixed else fc(x)).sigmoid()  # culprit
        return -torch.log(1 + 1e-6 - p).mean()  # culprit
    return run, (torch.randn(30, 8) * 8,)

@case("eps-lost", "float16")
def gumbel_noise(fixed):
    fc = nn.Linear(8, 400)
    def run(x):
        logits = fc(x)
        u = torch.rand(logits.shape).clamp(1e-6, 1 - 1e-6)  # culprit
        u = u if fixed else u.to(logits.dtype)  # culprit
        return (logits - (-u.log()).log()).softmax(-1)  # culprit
    return run, (torch.randn(40, 8),)

@case("ruinous-rounding", "bfloat16")
def one_minus_a_probability(fixed):
    fc = nn.Linear(8, 4)
    def run(x):
        logits = fc(x) + 6
        p = (logits.float() if fixed else logits).sigmoid()  # culprit
        miss = 1 - p.float()  # culprit
        return miss * 100
    return run, (torch.randn(12, 8),)

@case("ruinous-rounding", "bfloat16")
def small_residual_is_swallowed(fixed):
    fc = nn.Linear(4, 4)
    def run(x):
        start = x if fixed else x.bfloat16()  # culprit
        moved = start + 0.01 * fc(x / 100)  # culprit
        return moved.float() - start.float()
    return run, (torch.randn(6, 4) * 100,)

@case("ruinous-rounding", "bfloat16", "train")
def fault_in_every_layer(fixed):
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(32, 32)
        def forward(self, x):
            h = self.fc(x) + 5
            h = h.float() if fixed else h
            spread = h.square().mean(-1, keepdim=True) - h.mean(-1, keepdim=True).square()  # culprit
            return (h - h.mean(-1, keepdim=True)) * spread.clamp(min=1e-2).rsqrt()
    return nn.Sequential(*(Norm() for _ in range(6))), (torch.randn(8, 32),)

@case("ruinous-rounding", "bfloat16")
def long_cumulative_distribution(fixed):
    fc = nn.Linear(4, 3000)
    def run(x, draws):
        p = fc(x).float().softmax(-1)
        cumulative = (p if fixed else p.bfloat16()).cumsum(-1)  # culprit
        return cumulative.float().diff() * 3000
    return run, (torch.randn(2, 4), torch.rand(2, 9))

@case("checkpoint-weight-cache", "bfloat16", "train", autocast=False)
def weight_used_before_the_checkpoint(fixed):
    from functools import partial
    from torch.utils.checkpoint import create_selective_checkpoint_contexts
    fc = nn.Linear(4, 4)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten._to_copy.default])
    def run(x):
        with torch.autocast("cpu", cache_enabled=not fixed):  # culprit
            h = fc(x).float()
            return checkpoint(lambda h: fc(h).sin(), h, use_reentrant=False, context_fn=contexts)  # culprit
    return run, (torch.randn(3, 4),)

@case("autocast-wrong-device", "bfloat16", autocast=False)
def device_named_by_a_helper(fixed):
    import contextlib
    conv = nn.Conv1d(2, 2, 1)
    def run(x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.amp.autocast("cpu" if fixed else "mps", dtype=torch.float16))  # culprit
            return conv(x)
    return run, (torch.randn(1, 2, 5),)

@case("compile-dtype-differs", "bfloat16", backend="aot_eager")
def attention_fast_path(fixed):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    def run(x):
        y = encoder(x)  # culprit
        return (y.float() if fixed else y).mean(1)
    return run, (torch.randn(2, 5, 8),)

@case("compile-result-differs", "float16", backend="aot_eager")
def other_order_while_compiling(fixed):
    def run(q):
        late = torch.compiler.is_compiling() and not fixed
        return (q @ q.T) / 64 if late else (q / 64) @ q.T  # culprit
    return run, (torch.randn(4, 8) * 200,)

@case("promotion", "bfloat16")
def float64_table(fixed):
    fc = nn.Linear(8, 64)
    def run(x, table):
        return (fc(x) + (table.bfloat16() if fixed else table)).tanh()  # culprit
    return run, (torch.randn(32, 8), torch.randn(64, dtype=torch.float64))

@case("repeated-cast", "bfloat16", "train", autocast=False)
def cache_is_off(fixed):
    cell = nn.Linear(48, 48)
    def run(h):
        with torch.autocast("cpu", cache_enabled=fixed):  # culprit
            for _ in range(9):
                h = cell(h).tanh()  # culprit
        return h
    return run, (torch.randn(2, 48),)

@case("repeated-cast", "bfloat16", "train")
def transposed_weight_is_no_leaf(fixed):
    w = nn.Parameter(torch.randn(48, 48) / 7)
    def run(h):
        for _ in range(9):
            h = F.linear(h, w).tanh() if fixed else (h @ w.T).tanh()  # culprit
        return h
    return run, (torch.randn(2, 48),)

@case(None, "float16", "train")
def masks_that_add_up_to_minus_infinity(fixed):
    fc = nn.Linear(8, 8)
    def run(x, pad, future):
        scores = fc(x) @ x.mT
        least = torch.finfo(scores.dtype).min
        mask = pad.to(scores.dtype) * least + future.to(scores.dtype) * least
        return torch.max(scores + mask, torch.tensor(least)).softmax(-1) @ x
    return run, (torch.randn(5, 8), torch.arange(5) > 2, torch.ones(5, 5).triu(1))

@case(None, "float16", "train")
def softplus_by_hand_with_a_threshold(fixed):
    fc = nn.Linear(8, 8)
    def run(x):
        with torch.no_grad():
            h = fc(x) * 20
            soft = torch.where(h > 10, h, h.exp().log1p())
        return soft * fc(x)
    return run, (torch.randn(16, 8),)

@case(None, "bfloat16", "train")
def learned_fourier_features(fixed):
    first, second = nn.Linear(2, 32), nn.Linear(32, 3)
    return lambda x: second(torch.sin(6 * first(x))), (torch.rand(64, 2),)

@case(None, "bfloat16")
def pixels_for_display(fixed):
    conv = nn.Conv2d(3, 3, 1)
    return lambda x: (conv(x).sigmoid() * 255).round().to(torch.int64), (torch.randn(1, 3, 8, 8),)

@case(None, "bfloat16")
def accuracy_and_its_count(fixed):
    fc = nn.Linear(8, 3)
    def run(x, y):
        right = fc(x).argmax(-1) == y
        return right.sum(), right.float().mean().item(), fc(x) > 0
    return run, (torch.randn(300, 8), torch.randint(3, (300,)))

@case(None, "bfloat16", "train")
def difference_of_two_views_of_one_input(fixed):
    net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    return lambda x: F.mse_loss(net(x), net(x + 0.3 * torch.randn_like(x))), (torch.randn(16, 8),)
