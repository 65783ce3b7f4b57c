"""Faults and healthy programs from many fields, written after the checks were."""
import dataclasses
import math
import torch
import torch.nn.functional as F
from torch import nn
from torch.amp import custom_bwd, custom_fwd
from torch.utils.checkpoint import checkpoint
from programs import case

@case("overflow", "float16")
def linear_attention(fixed):
    qkv = nn.Linear(8, 24)
    def run(x):
        q, k, v = qkv(x).chunk(3, -1)
        q, k = F.elu(q) + 1, F.elu(k) + 1
        with torch.autocast("cpu", enabled=not fixed):
            q, k, v = (t.float() if fixed else t for t in (q, k, v))
            norm = 1 / (torch.einsum("ld,d->l", q, k.sum(0)) + 1e-6)  # culprit
            return q @ (k.T @ (v / len(v))) * norm[:, None] * len(v)
    return run, (torch.randn(3000, 8) * 6,)

@case("eps-lost", "float16", "train")
def cosine_of_a_padded_row(fixed):
    embed = nn.Linear(6, 6, bias=False)
    x = torch.randn(4, 6)
    x[1] = 0
    def run(x, y):
        a, b = embed(x), embed(y)
        a, b = (a.float(), b.float()) if fixed else (a, b)
        return F.cosine_similarity(a, b).detach() + a.mean()  # culprit
    return run, (x, torch.randn(4, 6))

@case("eps-lost", "float16", "train")
def masked_mean_of_nothing(fixed):
    fc = nn.Linear(6, 6)
    def run(x, mask):
        h = fc(x)
        mask = mask[..., None].to(torch.float32 if fixed else h.dtype)
        count = torch.clamp(mask.sum(1), min=1e-9)  # culprit
        return (h * mask).sum(1) / count  # culprit
    return run, (torch.randn(2, 4, 6), torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0]]))

@case("eps-lost", "bfloat16", "train")
def squashed_gaussian(fixed):
    fc = nn.Linear(6, 3)
    def run(x):
        action = (fc(x).float() if fixed else fc(x)).tanh()
        safe = action * (1 - 1e-5)  # culprit
        return torch.atanh(safe).pow(2).mean()  # culprit
    return run, (torch.randn(20, 6) * 4,)

@case("overflow", "float16", "train")
def kl_of_a_large_log_variance(fixed):
    fc = nn.Linear(6, 4)
    def run(x):
        mean, log_variance = fc(x).chunk(2, -1)
        log_variance = log_variance.clamp(-30, 20)
        variance = (log_variance.float() if fixed else log_variance).exp()  # culprit
        return (mean**2 + variance - log_variance).mean().log()
    return run, (torch.randn(30, 6) * 12,)

@case("overflow", "float16")
def residual_stream_grows(fixed):
    blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
    def run(x):
        x = x if fixed else x.half()
        for block in blocks:
            update = block(F.layer_norm(x, (8,))).abs() * 2e4
            x = x + update  # culprit
        return F.layer_norm(x, (8,))
    return run, (torch.randn(6, 8),)

@case("overflow", "float16")
def clamp_hides_the_overflow(fixed):
    fc = nn.Linear(8, 8)
    def run(x):
        h = fc(x)
        wide = (h.float() if fixed else h) * 300  # culprit
        wide = wide.clamp(-torch.finfo(wide.dtype).max, torch.finfo(wide.dtype).max)  # culprit
        return wide / 300
    return run, (torch.randn(6, 8) * 500,)

@case("overflow", "float16")
def standard_deviation_of_audio(fixed):
    conv = nn.Conv1d(1, 2, 3)
    def run(x):
        h = conv(x).float() if fixed else conv(x)
        spread = h.var(-1, keepdim=True)  # culprit
        return (h - h.mean(-1, keepdim=True)) / (spread + 1e-5).sqrt()
    return run, (torch.randn(1, 1, 64) * 3000,)

@case("overflow", "float16")
def count_of_pixels(fixed):
    fc = nn.Linear(1, 1)
    def run(x):
        p = fc(x).sigmoid()
        p = p.float() if fixed else p
        valid = (x > -3).to(p.dtype).sum()  # culprit
        return (p / 1000).sum() / valid * 1000
    return run, (torch.randn(80000, 1),)

@case("overflow", "float16", "train")
def weight_gradient_sums_over_a_long_batch(fixed):
    fc = nn.Linear(4, 2)
    def run(x):
        y = fc(x)  # culprit
        return y.float().mean() if fixed else y.float().sum()  # culprit
    return run, (torch.rand(3000, 4) * 100,)

@case("constant-out-of-range", "float16")
def sentinel_in_where(fixed):
    fc = nn.Linear(4, 5)
    def run(x, keep):
        h = fc(x)
        far = torch.tensor(6e4 if fixed else 1e10).to(h.dtype)  # culprit
        return (h + (~keep) * far).min(-1).values  # culprit
    return run, (torch.randn(3, 4), torch.tensor([True, False, True, True, False]))

@case("constant-out-of-range", "float16")
def full_like_with_a_float32_sentinel(fixed):
    fc = nn.Linear(4, 5)
    def run(x):
        h = fc(x)
        floor = torch.full_like(h, -6e4 if fixed else -9e15)  # culprit
        return torch.where(h > 0, h, floor).softmax(-1)
    return run, (torch.randn(3, 4),)

@case("ruinous-rounding", "float16")
def small_activations_squared(fixed):
    fc = nn.Linear(8, 16, bias=False)
    def run(x):
        h = fc(x).float() if fixed else fc(x)
        power = h.square().mean(-1, keepdim=True)  # culprit
        return h.float() * torch.rsqrt(power.float() + 1e-12)
    return run, (torch.randn(6, 8) * 3e-4,)

@case("ruinous-rounding", "bfloat16")
def sampler_step_sizes(fixed):
    fc = nn.Linear(4, 4)
    def run(x, sigmas):
        velocity = fc(x)
        sigmas = sigmas if fixed else sigmas.to(velocity.dtype)  # culprit
        step = sigmas[1:] - sigmas[:-1]  # culprit
        return velocity * step[:, None]
    return run, (torch.randn(40, 4), torch.linspace(1, 0.9, 41))

@case("ruinous-rounding", "bfloat16")
def decay_close_to_one(fixed):
    fc = nn.Linear(4, 8)
    def run(x):
        rate = fc(x).sigmoid() * 2e-3
        keep = torch.exp(-(rate.float() if fixed else rate))  # culprit
        state = torch.ones(3, 8)
        for _ in range(200):
            state = state * keep
        return state
    return run, (torch.randn(3, 4),)

@case("ruinous-rounding", "bfloat16")
def timestamps_as_a_feature(fixed):
    fc = nn.Linear(4, 1)
    def run(x, seconds):
        h = fc(x)
        seconds = seconds if fixed else seconds.to(h)  # culprit
        gaps = seconds.diff(dim=0)  # culprit
        return h[1:] * gaps
    return run, (torch.randn(30, 4), 86400 + torch.rand(30, 1).cumsum(0) * 60)

@case("ruinous-rounding", "bfloat16")
def nearest_code(fixed):
    codes = torch.randn(32, 4) + 20
    def run(x):
        with torch.autocast("cpu", enabled=not fixed):
            distances = (x * x).sum(1, keepdim=True) - 2 * x @ codes.T + (codes * codes).sum(1)  # culprit
        return distances.argmin(1)
    return run, (torch.randn(64, 4) + 20,)

@case("ruinous-rounding", "bfloat16")
def sampling_grid(fixed):
    conv = nn.Conv2d(1, 1, 1, bias=False)
    def run(image):
        h = conv(image)
        xs = torch.linspace(-1, 1, 1500, dtype=torch.float32 if fixed else h.dtype)  # culprit
        grid = torch.stack([xs, torch.zeros_like(xs)], -1)[None, None]
        return F.grid_sample(h, grid, align_corners=True)  # culprit
    return run, (torch.randn(1, 1, 2, 1500),)

@case("ruinous-rounding", "bfloat16")
def integral_image(fixed):
    fc = nn.Linear(1, 1)
    def run(x):
        h = fc(x).sigmoid()
        totals = (h.float() if fixed else h).cumsum(0)  # culprit
        return totals[4:] - totals[:-4]  # culprit
    return run, (torch.randn(1500, 1),)

@case("ruinous-rounding", "bfloat16")
def cross_entropy_of_offset_logits(fixed):
    fc = nn.Linear(8, 10)
    def run(x):
        logits = fc(x)
        shifted = (logits.float() if fixed else logits) + 200  # culprit
        return shifted.softmax(-1)
    return run, (torch.randn(16, 8),)

@case("ruinous-rounding", "bfloat16", "train")
def gradient_of_a_shared_row(fixed):
    table = nn.Parameter(torch.randn(2, 4))
    def run(ids):
        rows = table[ids].bfloat16() if fixed else table.bfloat16()[ids]  # culprit
        return rows.float().pow(2).mean()
    return run, (torch.randint(2, (3000,)),)

@case("accumulation-stalls", "bfloat16", "train", autocast=False)
def gradients_accumulate_in_bfloat16(fixed):
    weight = nn.Parameter(torch.ones(4, dtype=torch.float32 if fixed else torch.bfloat16))
    def run(xs):
        for x in xs:
            (weight * x.to(weight.dtype)).sum().backward()  # culprit
        return weight.grad.clone()
    return run, (torch.rand(600, 4) + 0.5,)

@case("update-rounds-away", "bfloat16")
def teacher_follows_the_student(fixed):
    student, teacher = nn.Linear(8, 8), nn.Linear(8, 8).to(torch.float32 if fixed else torch.bfloat16)
    def run(x):
        for slow, fast in zip(teacher.parameters(), student.parameters()):
            slow.data = slow.data * 0.9995 + fast.data.to(slow.dtype) * 0.0005  # culprit
        return teacher(x)
    return run, (torch.randn(3, 8),)

@case("update-rounds-away", "bfloat16")
def running_statistics_by_lerp(fixed):
    class Tracker(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 16)
            self.register_buffer("centre", torch.full((16,), 3.0, dtype=torch.float32 if fixed else torch.bfloat16))
        def forward(self, x):
            for row in x:
                self.centre.lerp_(self.fc(row).to(self.centre.dtype) + 5, 0.002)  # culprit
            return self.centre.clone()
    return Tracker(), (torch.randn(120, 4),)

@case("positions-in-half", "float16")
def flat_pixel_indices(fixed):
    fc = nn.Linear(4, 2)
    def run(x, image):
        at = (fc(x).sigmoid() * 0 + x[:, :2].abs().clamp(max=1) * 99).round().to(torch.float32 if fixed else torch.float16)
        flat = at[:, 0] * 100 + at[:, 1]  # culprit
        return image.flatten()[flat.long()]
    return run, (torch.randn(40, 4), torch.randn(101, 100))

@case("positions-in-half", "bfloat16")
def class_ids_beside_the_boxes(fixed):
    fc = nn.Linear(4, 1200)
    def run(x):
        score, label = fc(x).max(-1, keepdim=True)
        score = score.float() if fixed else score
        return torch.cat([score, label.to(score.dtype)], -1)  # culprit
    return run, (torch.randn(12, 4),)

@case("overflow", "float16")
def float_before_the_product(fixed):
    fc = nn.Linear(16, 16)
    def run(x):
        q = fc(x).float()  # culprit
        with torch.autocast("cpu", enabled=not fixed):
            scores = torch.einsum("id,jd->ij", q, q)  # culprit
        return (scores / 1e4).softmax(-1)
    return run, (torch.randn(6, 16) * 200,)

@case("half-outside-autocast", "bfloat16", "train")
def sparse_adjacency(fixed):
    fc, adjacency = nn.Linear(4, 4), torch.eye(5).to_sparse()
    def run(x):
        h = fc(x)
        with torch.autocast("cpu", enabled=False):  # culprit
            return torch.sparse.mm(adjacency, h.float() if fixed else h)  # culprit
    return run, (torch.randn(5, 4),)

@case("half-outside-autocast", "bfloat16", "train", autocast=False)
def attention_with_a_float32_cache(fixed):
    fc = nn.Linear(8, 8)
    def run(x, cache):
        with torch.autocast("cpu"):
            q = fc(x)
        return F.scaled_dot_product_attention(q.float() if fixed else q, cache, cache)  # culprit
    return run, (torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8))

@case("precision-exception", "bfloat16", "train")
def hook_returns_float32(fixed):
    fc = nn.Linear(4, 4)
    def run(x):
        h = fc(x)
        h.register_hook(lambda g: (g * x).to(g.dtype) if fixed else g * x)  # culprit
        return h * 2
    return run, (torch.randn(3, 4),)

@case("dtype-mismatch", "float16", "train", rules="cuda")
def softmax_weights_scattered(fixed):
    gate = nn.Linear(4, 6)
    def run(x):
        logits = gate(x)
        top, at = logits.topk(2)
        weights = top.softmax(-1)
        gates = torch.zeros_like(logits)  # culprit
        gates.scatter_(1, at, weights.to(gates.dtype) if fixed else weights)  # culprit
        return gates * logits
    return run, (torch.randn(3, 4),)

@case("half-outside-autocast", "bfloat16", "train", autocast=False)
def loss_outside_the_region(fixed):
    fc = nn.Linear(4, 1)
    def run(x, y):
        with torch.autocast("cpu"):
            p = fc(x).sigmoid()
        return F.binary_cross_entropy(p.float() if fixed else p, y)  # culprit
    return run, (torch.randn(3, 4), torch.rand(3, 1))

@case("half-outside-autocast", "bfloat16", autocast=False)
def table_cached_under_autocast(fixed):
    class Cached(nn.Module):
        table = None
        def forward(self, x, w):
            if self.table is None:
                with torch.autocast("cpu", enabled=not fixed):
                    self.table = w @ w.T  # culprit
            return x @ self.table  # culprit
    return Cached(), (torch.randn(3, 4), torch.randn(4, 4))

@case("ruinous-rounding", "bfloat16")
def gram_matrix_is_not_positive(fixed):
    def run(x):
        with torch.autocast("cpu", enabled=not fixed):
            gram = x.T @ x  # culprit
        return torch.linalg.cholesky(gram + 1e-2 * torch.eye(12)).diagonal().log().sum()  # culprit
    return run, (torch.randn(40, 3) @ torch.randn(3, 12),)

@case("ruinous-rounding", "bfloat16")
def probabilities_miss_the_simplex(fixed):
    fc = nn.Linear(4, 7)
    def run(x):
        p = (fc(x).float() if fixed else fc(x)).softmax(-1)  # culprit
        assert (p.float().sum(-1) - 1).abs().max() < 1e-5  # culprit
        return p
    return run, (torch.randn(30, 4),)

@case("function-backward-autocast", "bfloat16", "train")
def helper_does_the_backward(fixed):
    def input_gradient(g, w):
        return F.linear(g, w.T)  # culprit
    class Quantised(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w.sign())
            return F.linear(x, w.sign())

        @staticmethod
        def backward(ctx, g):  # culprit
            (w,) = ctx.saved_tensors
            return input_gradient(g.to(w.dtype) if fixed else g, w), None  # culprit
    return Quantised.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(5, 4))

@case("function-cast-inputs-idle", "float16", "train")
def tensor_hidden_in_a_dataclass(fixed):
    @dataclasses.dataclass
    class Box:
        value: torch.Tensor
    class Weighted(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32)  # culprit
        def forward(ctx, x, box):
            return x @ box.value  # culprit

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            return g, None
    fc = nn.Linear(4, 4)
    def run(x):
        h = fc(x)
        return Weighted.apply(h, Box(h.detach().float() if fixed else h.detach()))  # culprit
    return run, (torch.randn(4, 4),)

@case("function-wrong-decorator", "bfloat16", "train")
def decorators_swapped(fixed):
    first, second = (custom_fwd, custom_bwd) if fixed else (custom_bwd, custom_fwd)
    class Negate(torch.autograd.Function):
        @staticmethod
        @first(device_type="cpu")  # culprit
        def forward(ctx, x):  # culprit
            return -x

        @staticmethod
        @second(device_type="cpu")  # culprit
        def backward(ctx, g):  # culprit
            return -g
    return Negate.apply, (torch.randn(3, requires_grad=True),)

@case("recompute-differs", "bfloat16", "train")
def replay_under_the_default_dtype(fixed):
    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return (x @ w).tanh()

        @staticmethod
        def backward(ctx, g):  # culprit
            x, w = (t.detach().requires_grad_() for t in ctx.saved_tensors)
            with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16 if fixed else torch.float16):  # culprit
                y = (x @ w).tanh()  # culprit
            return torch.autograd.grad(y, (x, w), g)
    return Replay.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True))

@case("ruinous-rounding", "bfloat16", "train")
def derivative_from_a_rounded_result(fixed):
    class Squash(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32 if fixed else None)  # culprit
        def forward(ctx, x):
            y = x.tanh()  # culprit
            ctx.save_for_backward(y)
            return y

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            return g * (1 - ctx.saved_tensors[0] ** 2)  # culprit
    fc = nn.Linear(4, 16)
    fc.bias.data += 4
    return lambda x: Squash.apply(fc(x)), (torch.randn(8, 4) * 0.3,)

@case("stale-weight-cache", "bfloat16", "train")
def sharpness_aware_perturbation(fixed):
    fc = nn.Linear(4, 4)
    def run(x):
        clean = fc(x).pow(2).mean()
        with torch.no_grad():
            torch._foreach_add_(list(fc.parameters()), 0.05)  # culprit
        if fixed:
            torch.clear_autocast_cache()
        return fc(x).pow(2).mean() + clean.detach()  # culprit
    return run, (torch.randn(6, 4),)

@case("backward-inside-autocast", "float16", "train", autocast=False)
def gradient_penalty_inside_the_region(fixed):
    critic = nn.Linear(4, 1)
    def run(x):
        with torch.autocast("cpu", torch.float16, enabled=not fixed):  # culprit
            with torch.autocast("cpu", enabled=False):
                score = critic(x).sum() * 1e6  # culprit
            (slope,) = torch.autograd.grad(score, x, create_graph=True)  # culprit
        return slope.norm() * 1e-6
    return run, (torch.randn(3, 4, requires_grad=True),)

@case("gradient-underflow", "float16", "train", fixed=dict(loss_scale=2.0**14))
def deep_stack_of_sigmoids(fixed):
    net = nn.Sequential(*(m for _ in range(7) for m in (nn.Linear(8, 8), nn.Sigmoid())))
    def run(x):
        return net(x).float().mean()  # culprit
    return run, (torch.randn(32, 8),)

@case("scaler-order", "float16", "train", autocast=False)
def second_loss_is_not_scaled(fixed):
    fc, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu", init_scale=256.0)
    optimizer = torch.optim.SGD(fc.parameters(), lr=0.1)
    def run(x):
        with torch.autocast("cpu", torch.float16):
            main, extra = F.mse_loss(fc(x), x[:, :2]), fc.weight.abs().mean()
        scaler.scale(main).backward()
        (scaler.scale(extra) if fixed else extra).backward()  # culprit
        scaler.step(optimizer)
        scaler.update()
    return run, (torch.randn(6, 4),)

@case("compile-backward-autocast", "bfloat16", "train", backend="aot_eager", fixed=dict(autocast=False))
def compiled_function_with_cast_inputs(fixed):
    class Solve(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32)  # culprit
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return x @ w

        @staticmethod
        def backward(ctx, g):  # culprit
            return g @ ctx.saved_tensors[0].T, None  # culprit
    return lambda x, w: Solve.apply(x, w), (torch.randn(3, 4, requires_grad=True), torch.randn(4, 4))

@case("promotion", "float16", "train")
def float32_scale_of_one_element(fixed):
    conv, gamma = nn.Conv2d(4, 4, 1), nn.Parameter(torch.ones(1))
    def run(x):
        h = conv(x)
        h = h * (gamma.to(h.dtype) if fixed else gamma)  # culprit
        return conv(F.silu(h)).float().mean()
    return run, (torch.randn(2, 4, 16, 16),)

@case("repeated-cast", "bfloat16", "inference")
def decoding_in_inference_mode(fixed):
    cell = nn.GRUCell(16, 16).to(torch.bfloat16 if fixed else torch.float32)
    def run(h):
        for _ in range(10):
            h = cell(h, h)  # culprit
        return h
    return run, (torch.randn(1, 16),)

@case(None, "float16", "train", rules="cuda")
def transformer_with_padding(fixed):
    net = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    pad = torch.arange(6) >= torch.tensor([[6], [3]])
    mask = nn.Transformer.generate_square_subsequent_mask(6)
    return lambda x: net(x, x, tgt_mask=mask, src_key_padding_mask=pad), (torch.randn(2, 6, 16),)

@case(None, "float16", "train")
def speech_with_ctc(fixed):
    rnn, head = nn.GRU(4, 8), nn.Linear(8, 5)
    def run(x, y):
        return F.ctc_loss(head(rnn(x)[0]).log_softmax(-1), y, [12, 12], [3, 3])
    return run, (torch.randn(12, 2, 4), torch.randint(1, 5, (2, 3)))

@case(None, "bfloat16", "train")
def mixture_of_experts(fixed):
    gate, experts = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    def run(x):
        weights, chosen = gate(x).softmax(-1, dtype=torch.float32).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(experts):
            rows, slots = (chosen == index).nonzero(as_tuple=True)
            out = out.index_add(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return out
    return run, (torch.randn(256, 8),)

@case(None, "float16")
def online_softmax(fixed):
    def run(q, k):
        top, total = torch.full((4,), -math.inf), torch.zeros(4)
        for block in k.split(3):
            scores = (q @ block.T).float()
            new = torch.maximum(top, scores.amax(-1))
            total = total * (top - new).exp() + (scores - new[:, None]).exp().sum(-1)
            top = new
        return top + total.log()
    return run, (torch.randn(4, 8), torch.randn(12, 8))

@case(None, "float16", "train")
def missing_labels_are_nan(fixed):
    fc, y = nn.Linear(4, 3), torch.randn(6, 3)
    y[::2, 1] = math.nan
    def run(x, y):
        known = ~y.isnan()
        return F.mse_loss(fc(x)[known], y[known]) + (fc(x).detach() - y).abs().nanmean()
    return run, (torch.randn(6, 4), y)

@case(None, "bfloat16")
def top_k_sampling(fixed):
    fc = nn.Linear(8, 50)
    def run(x):
        logits = fc(x)
        logits[logits < logits.topk(5).values[:, -1:]] = -math.inf
        return torch.multinomial(logits.softmax(-1), 1), logits.argmax(-1)
    return run, (torch.randn(40, 8),)

@case(None, "bfloat16", "train")
def fake_quantisation(fixed):
    fc, head = nn.Linear(8, 32), nn.Linear(32, 4)
    def run(x):
        h = fc(x)
        scale = 127 / h.abs().amax(-1, keepdim=True).clamp(min=1e-5)
        return head(h + ((h * scale).round().to(torch.int32) / scale - h).detach())
    return run, (torch.randn(16, 8),)

@case(None, "bfloat16", "train", rules="cuda")
def rotary_done_right(fixed):
    fc = nn.Linear(8, 8)
    def run(x, positions):
        q = fc(x)
        with torch.autocast(x.device.type, enabled=False):
            angles = positions[:, None].float() @ (1e4 ** -torch.linspace(0, 1, 8))[None]
        return q * angles.cos().to(q.dtype) + q.roll(1, -1) * angles.sin().to(q.dtype)
    return run, (torch.randn(16, 8), torch.arange(8000, 8016))

@case(None, "float16", "train", autocast=False)
def gan_with_one_scaler(fixed):
    maker, critic, scaler = nn.Linear(4, 4), nn.Linear(4, 1), torch.amp.GradScaler("cpu", init_scale=128.0)
    first, second = (torch.optim.Adam(net.parameters()) for net in (critic, maker))
    def run(z, real):
        with torch.autocast("cpu", torch.float16):
            fake = maker(z)
            loss = F.softplus(critic(fake.detach())).float().mean() + F.softplus(-critic(real)).float().mean()
        (slope,) = torch.autograd.grad(scaler.scale(loss), real, create_graph=True)
        scaler.scale(loss + (slope / scaler.get_scale()).pow(2).sum()).backward()
        scaler.unscale_(first)
        nn.utils.clip_grad_norm_(critic.parameters(), 1.0)
        with torch.autocast("cpu", torch.float16):
            loss = F.softplus(-critic(fake)).float().mean()
        scaler.scale(loss).backward(inputs=list(maker.parameters()))
        scaler.unscale_(second)
        nn.utils.clip_grad_norm_(maker.parameters(), 1.0)
        scaler.step(first)
        scaler.step(second)
        scaler.update()
        return loss
    return run, (torch.randn(8, 4), torch.randn(8, 4, requires_grad=True))

@case(None, "bfloat16", "train", autocast=False)
def bfloat16_weights_with_a_large_step(fixed):
    net = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 4)).bfloat16()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2, weight_decay=0)
    def run(x):
        loss = net(x).float().pow(2).mean()
        loss.backward()
        optimizer.step()
        return loss
    return run, (torch.randn(16, 32).bfloat16(),)

@case(None, "float16", "train")
def long_recurrence(fixed):
    cell = nn.RNNCell(4, 8)
    def run(xs):
        h = None
        for x in xs:
            h = checkpoint(cell, x, h, use_reentrant=False)
        return h.float().pow(2).sum()
    return run, (torch.randn(60, 2, 4),)

@case(None, "bfloat16", "train")
def normalised_output(fixed):
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.GroupNorm(2, 16, affine=False))
    return lambda x: {"features": net(x), "peak": net(x).max(), "drift": net(x).mean()}, (torch.randn(6, 8),)

@case(None, "bfloat16", "train")
def score_of_one_pair(fixed):
    fc = nn.Linear(16, 16)
    return lambda a, b: (fc(a) * fc(b)).sum() - fc(a).mean(), (torch.randn(16), torch.randn(16))
