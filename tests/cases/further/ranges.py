"""Overflow, underflow, and guards that round away."""
import math
import torch
import torch.nn.functional as F
from torch import nn
from programs import case

@case("overflow", "float16")
def gram_matrix(fixed):
    conv = nn.Conv2d(3, 4, 1)
    def run(x):
        f = conv(x).relu().flatten(2)
        n = f.shape[-1]
        gram = (f / n) @ f.mT if fixed else f @ f.mT / n  # culprit
        return gram.float().pow(2).mean()
    return run, (torch.randn(1, 3, 32, 32) * 40,)

@case("overflow", "float16", "train")
def contrastive_exp(fixed):
    fc = nn.Linear(8, 8)
    def run(x):
        z = F.normalize(fc(x), dim=-1)
        logits = z @ z.T / 0.05
        e = (logits.float() if fixed else logits).exp()  # culprit
        return -(e.diagonal() / e.sum(-1)).log().mean()
    return run, (torch.randn(6, 8),)

@case("overflow", "float16")
def dice_sums(fixed):
    conv = nn.Conv2d(1, 1, 1)
    def run(x, y):
        p = conv(x).sigmoid()
        p = p.float() if fixed else p
        overlap = (p * y).sum()
        union = p.sum() + y.sum()  # culprit
        return 2 * overlap / union
    return run, (torch.randn(1, 1, 420, 420), torch.rand(1, 1, 420, 420).round())

@case("overflow", "float16")
def box_areas(fixed):
    fc = nn.Linear(4, 2)
    def run(x):
        size = fc(x).sigmoid() * 900
        size = size.float() if fixed else size
        area = size[:, 0] * size[:, 1]  # culprit
        overlap = size.min(-1).values * 50
        return overlap / (area + 1)
    return run, (torch.randn(12, 4),)

@case("overflow", "float16")
def raw_feature_too_large(fixed):
    fc = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8))
    def run(x):
        return fc(x / 1e5 if fixed else x)  # culprit
    return run, (torch.rand(5, 3) * 3e5,)

@case("overflow", "float16")
def nan_to_num_hides_it(fixed):
    fc = nn.Linear(8, 8)
    def run(x):
        h = fc(x)
        energy = (h.float() if fixed else h).pow(2).sum(-1)  # culprit
        return energy.nan_to_num().sqrt()
    return run, (torch.randn(6, 8) * 600,)

@case("overflow", "float16")
def sampling_refuses_the_nan(fixed):
    fc = nn.Linear(8, 20)
    def run(x):
        logits = fc(x)
        logits = (logits.float() if fixed else logits) / 1e-5  # culprit
        return torch.multinomial(logits.softmax(-1), 1)
    return run, (torch.randn(1, 8),)

@case("overflow", "float16", "train")
def assertion_on_the_loss(fixed):
    fc = nn.Linear(8, 8)
    def run(x):
        h = fc(x)
        loss = ((h.float() if fixed else h) ** 4).mean().log()  # culprit
        assert torch.isfinite(loss), "diverged"
        return loss
    return run, (torch.randn(6, 8) * 40,)

@case("overflow", "float16", "train")
def logistic_by_hand(fixed):
    fc = nn.Linear(8, 8)
    def run(x):
        h = fc(x)
        return h.sigmoid() if fixed else 1 / (1 + torch.exp(-h))  # culprit
    return run, (torch.randn(6, 8) * 12,)

@case("overflow", "float16", "train", rules="cuda")
def gradient_of_a_tiny_probability(fixed):
    fc = nn.Linear(8, 4)
    def run(x):
        h = fc(x) - 12
        return -(F.logsigmoid(h) if fixed else torch.log(h.sigmoid())).sum()  # culprit
    return run, (torch.randn(6, 8),)

@case("constant-out-of-range", "float16")
def additive_mask_with_an_empty_row(fixed):
    def run(q, keep):
        scores = q @ q.mT
        bias = (1 - keep.to(scores.dtype)) * (-1e4 if fixed else -1e9)  # culprit
        return (scores + bias[:, None]).softmax(-1)[:1 if fixed else 2]
    return run, (torch.randn(2, 4, 4), torch.tensor([[1.0, 1, 0, 0], [0, 0, 0, 0]]))

@case("constant-out-of-range", "float16")
def float32_mask_cast_by_autocast(fixed):
    def run(q, pad):
        bias = torch.zeros(2, 4, 4).masked_fill(pad[:, None], -1e2 if fixed else torch.finfo(q.dtype).min)  # culprit
        return torch.baddbmm(bias, q, q.mT).softmax(-1)[:1 if fixed else 2]  # culprit
    return run, (torch.randn(2, 4, 4), torch.tensor([[False, False, True, True], [True] * 4]))

@case("constant-out-of-range", "float16")
def two_masks_add_up(fixed):
    def run(q, pad):
        scores = q @ q.mT - 40
        bias = pad[:, None].to(scores.dtype) * torch.finfo(scores.dtype).min  # culprit
        masked = scores.masked_fill(pad[:, None], -6e4) if fixed else scores + bias  # culprit
        return masked.softmax(-1)
    return run, (torch.randn(2, 4, 4), torch.tensor([[False, False, True, True], [True] * 4]))

@case("eps-lost", "float16", "train")
def entropy_eps(fixed):
    fc = nn.Linear(8, 6)
    def run(x):
        logits = fc(x)
        p = (logits.float() if fixed else logits).softmax(-1)
        return -(p * torch.log(p + 1e-9)).sum(-1).mean()  # culprit
    return run, (torch.randn(6, 8) * 16,)

@case("eps-lost", "float16", "train")
def distance_to_itself(fixed):
    fc = nn.Linear(4, 4)
    def run(x):
        z = fc(x).float() if fixed else fc(x)
        squares = (z[:, None] - z[None]).pow(2).sum(-1)
        squares = squares + 1e-12  # culprit
        return squares.sqrt().mean()
    return run, (torch.randn(5, 4),)

@case("eps-lost", "bfloat16", "train")
def angular_margin(fixed):
    fc = nn.Linear(8, 8)
    def run(x):
        z = F.normalize(fc(x), dim=-1)
        cosine = z @ z.T
        cosine = (cosine.float() if fixed else cosine).clamp(-1 + 1e-4, 1 - 1e-4)  # culprit
        return torch.acos(cosine).mean()
    return run, (torch.randn(6, 8),)

@case("eps-lost", "bfloat16", "train")
def inverse_sigmoid(fixed):
    fc = nn.Linear(8, 4)
    def run(x):
        p = (fc(x).float() if fixed else fc(x)).sigmoid()
        return torch.logit(p, eps=1e-5).mean()  # culprit
    return run, (torch.randn(12, 8) * 8,)

@case("eps-lost", "float16", "train", autocast=False)
def adam_on_float16_weights(fixed):
    fc = nn.Linear(4, 2).to(torch.float32 if fixed else torch.float16)
    optimizer = torch.optim.Adam(fc.parameters())
    def run(x):
        (fc(x.to(fc.weight.dtype)).sum() * 1e-3).backward()
        optimizer.step()  # culprit
    return run, (torch.randn(3, 4),)

@case("rounded-to-singularity", "bfloat16", "train")
def focal_loss_by_hand(fixed):
    fc = nn.Linear(8, 4)
    def run(x):
        p = (fc(x).float() if fixed else fc(x)).sigmoid()  # culprit
        return -(p * p * torch.log(1 - p)).mean()  # culprit
    return run, (torch.randn(12, 8) * 6,)

@case("rounded-to-singularity", "float16")
def log_of_softmax(fixed):
    fc = nn.Linear(8, 6)
    def run(x):
        logits = fc(x)
        return logits.log_softmax(-1) if fixed else logits.softmax(-1).log()  # culprit
    return run, (torch.randn(6, 8) * 16,)

@case("cancellation", "bfloat16")
def negative_variance(fixed):
    fc = nn.Linear(8, 16)
    def run(x):
        h = fc(x) + 30
        h = h.float() if fixed else h
        variance = (h * h).mean(-1, keepdim=True) - h.mean(-1, keepdim=True) ** 2  # culprit
        return torch.rsqrt(variance + 1e-5)
    return run, (torch.randn(16, 8) * 2,)

@case("ruinous-rounding", "bfloat16")
def negative_squared_distance(fixed):
    def run(x):
        with torch.autocast("cpu", enabled=not fixed):
            products = x @ x.T  # culprit
        norms = (x * x).sum(-1)
        squares = norms[:, None] + norms[None] - 2 * products  # culprit
        return (squares + 1e-2).sqrt()  # culprit
    return run, (torch.randn(12, 8) + 4,)

@case("underflow", "float16")
def product_of_probabilities(fixed):
    fc = nn.Linear(8, 60)
    def run(x):
        p = fc(x).sigmoid()
        joint = (p.float() if fixed else p).cumprod(-1)[:, -1]  # culprit
        return joint / joint.sum()  # culprit
    return run, (torch.randn(4, 8),)

@case("gradient-underflow", "float16", "train", rules="cuda", fixed=dict(loss_scale=65536.0))
def tiny_auxiliary_weight(fixed):
    main, aux = nn.Linear(8, 4), nn.Linear(8, 64)
    def run(x):
        side = aux(x).float().pow(2).mean()  # culprit
        return main(x).float().pow(2).mean() + 1e-6 * side  # culprit
    return run, (torch.randn(32, 8),)

@case("gradient-underflow", "float16", "train", fixed=dict(loss_scale=65536.0))
def mean_over_many_pixels(fixed):
    conv = nn.Conv1d(1, 4, 1)
    def run(x):
        y = conv(x)  # culprit
        return F.mse_loss(y, y.detach().float() + 0.002 * x)  # culprit
    return run, (torch.randn(1, 1, 20000),)

@case("nonfinite-input", "bfloat16", "train")
def nan_in_the_batch(fixed):
    fc, x = nn.Linear(4, 2), torch.randn(5, 4)
    x[2, 1] = 0 if fixed else math.nan
    def run(x):
        return fc(x).pow(2).mean()  # culprit
    return run, (x,)

@case("nonfinite", "bfloat16")
def whole_row_masked(fixed):
    def run(q, pad):
        scores = (q @ q.mT).masked_fill(pad, -1e4 if fixed else -math.inf)  # culprit
        return scores.softmax(-1)  # culprit
    return run, (torch.randn(4, 4), torch.ones(4, 4).triu().bool())

@case(None, "float16", "train", autocast=False)
def scaler_skips_its_first_step(fixed):
    fc, scaler = nn.Linear(8, 2), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(fc.parameters())
    def run(x):
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(fc(x), x[:, :2] * 9)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(fc.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        return loss.item()
    return run, (torch.randn(4, 8),)

@case(None, "float16", "train")
def large_constant_that_acts_as_a_mask(fixed):
    fc = nn.Linear(4, 4)
    def run(x, keep):
        scores = fc(x) @ x.mT
        return (scores + (1 - keep.to(scores.dtype)) * -1e9).softmax(-1) @ x
    return run, (torch.randn(4, 4), torch.ones(4, 4).tril())

@case(None, "float16")
def saturating_overflow(fixed):
    fc = nn.Linear(8, 8)
    def run(x):
        h = fc(x)
        return torch.tanh(h**3) + 1 / (1 + torch.exp(-h * 4))
    return run, (torch.randn(16, 8) * 60,)

@case(None, "bfloat16", "train")
def masked_logits_are_returned(fixed):
    fc = nn.Linear(8, 5)
    def run(x, legal):
        return (fc(x) + legal.log()).log_softmax(-1)
    return run, (torch.randn(4, 8), torch.tensor([1.0, 0, 1, 1, 0]))

@case(None, "float16")
def division_by_zero_that_is_thrown_away(fixed):
    fc = nn.Linear(8, 5)
    def run(x, counts):
        h = fc(x)
        return torch.where(counts > 0, h / counts.to(h.dtype), 0)
    return run, (torch.randn(4, 8), torch.tensor([1, 0, 3, 1, 0]))

@case(None, "float16", "train", rules="cuda")
def softmax_has_no_gradient_under_a_sum(fixed):
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 5), nn.Softmax(-1)), (torch.randn(4, 8),)

@case(None, "float16", "train")
def adapter_that_starts_at_zero(fixed):
    base, down, up = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2), nn.Linear(2, 8)
    nn.init.zeros_(up.weight)
    return lambda x: (base(x) + up(down(x))).pow(2).mean(), (torch.randn(4, 8),)

@case(None, "float16", "train", rules="cuda")
def large_vocabulary(fixed):
    head = nn.Linear(8, 6000)
    return lambda x, y: F.cross_entropy(head(x), y), (torch.randn(16, 8) * 6, torch.randint(6000, (16,)))
