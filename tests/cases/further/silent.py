"""Faults that raise nothing and leave the loss finite. Each was written after the public report that it names."""
import torch
import torch.nn.functional as F
from torch import nn
from programs import case

BF, FP = torch.bfloat16, torch.float16

def stored(fixed, dtype=BF):
    return torch.float32 if fixed else dtype

@case("any", "float16", autocast=False)
def shadow_weights_in_half(fixed):
    """d8ahazard/sd_dreambooth_extension#1415"""
    unet = nn.Conv2d(8, 8, 3).half()
    shadows = [(p.detach() * 1.05).to(stored(fixed, FP)) for p in unet.parameters()]
    def run():
        for shadow, p in zip(shadows, unet.parameters()):
            shadow.sub_((1 - 0.9999) * (shadow - p))  # culprit
    return run, ()

@case("any", "bfloat16", "train", autocast=False)
def second_moment_never_decays(fixed):
    """NVIDIA-NeMo/Automodel#2248"""
    fc = nn.Linear(32, 32, bias=False).to(stored(fixed))
    optimizer = torch.optim.AdamW(fc.parameters(), lr=1e-2, weight_decay=0, foreach=True)
    def run(x):
        optimizer.zero_grad()
        loss = fc(x.to(fc.weight.dtype)).float().square().mean()
        loss.backward()
        optimizer.step()  # culprit
        return loss.detach()
    run(torch.randn(16, 32) * 4)
    return run, (torch.randn(16, 32),)

@case("any", "bfloat16", "train", autocast=False)
def update_in_float32_written_back(fixed):
    """workofart/ml-by-hand#85"""
    norm = nn.LayerNorm(48, bias=False).to(BF)
    master = norm.weight.detach().float()
    def run(x, y):
        loss = F.mse_loss(norm(x).float(), y)
        loss.backward()
        with torch.no_grad():
            step = 6e-4 * norm.weight.grad.float().sign()
            new = master.sub_(step) if fixed else norm.weight.float() - step  # culprit
            norm.weight.copy_(new)  # culprit
        return loss.detach()
    return run, (torch.randn(8, 48).to(BF), torch.randn(8, 48))

@case("any", "bfloat16", "train", autocast=False)
def ramped_adapter_merged_into_the_weight(fixed):
    """kyegomez/SingLoRA#6"""
    base, a = torch.randn(32, 32).to(BF) / 5, nn.Parameter(torch.randn(32, 4).to(BF) / 8)
    def run(x):
        delta = 0.002 * (a @ a.T)
        if fixed:
            return (x @ delta).float()
        adapted = x @ (base + delta)  # culprit
        return adapted.float() - (x @ base).float()  # culprit
    return run, (torch.randn(16, 32).to(BF),)

@case("any", "bfloat16", "train", autocast=False)
def nearest_where_stochastic_is_needed(fixed):
    """pytorch/ao#1124"""
    table = nn.Embedding(32, 32).to(BF)
    def run(ids):
        loss = table(ids).float().square().sum()
        loss.backward()
        exact = table.weight.detach().float() - 2e-4 * table.weight.grad.float()  # culprit
        if fixed:
            bits = exact.view(torch.int32)
            exact = ((bits + torch.randint(0, 65536, bits.shape, dtype=torch.int32)) & -65536).view(torch.float32)
        table.weight.data.copy_(exact)  # culprit
        return loss.detach()
    return run, (torch.arange(32),)

@case("any", "bfloat16", "train", autocast=False)
def kahan_summation_switched_off(fixed):
    """pytorch/torchdistx#52"""
    fc = nn.Linear(24, 24, bias=False).to(BF)
    carry = torch.zeros(24, 24, dtype=BF)
    def run(x):
        loss = fc(x).float().abs().mean()
        loss.backward()
        p, grad = fc.weight.data, fc.weight.grad
        size = grad.abs().add_(1e-8)
        if fixed:
            carry.addcdiv_(grad, size, value=-2e-5)
            old = p.detach().clone()
            p.add_(carry)
            carry.add_(old.sub_(p))
        else:
            p.addcdiv_(grad, size, value=-2e-5)  # culprit
        return loss.detach()
    return run, (torch.randn(8, 24).to(BF),)

@case("any", "bfloat16", autocast=False)
def softmax_sums_in_its_input_dtype(fixed):
    """pytorch/executorch#20090"""
    def run(x):
        powers = (x - x.max()).exp()
        total = torch.zeros(len(x), dtype=stored(fixed))  # culprit
        for column in powers.unbind(1):
            total = total + column  # culprit
        return powers / total[:, None]
    return run, (torch.randn(2, 400).to(BF) / 50,)

@case("any", "bfloat16", autocast=False)
def average_loss_over_an_epoch(fixed):
    """pytorch/xla#2425"""
    meter = nn.Module()
    meter.register_buffer("total", torch.tensor(4096.0, dtype=stored(fixed)))
    def run(loss):
        meter.total = meter.total + loss  # culprit
        return meter.total / 2000
    return run, (torch.tensor(2.0, dtype=BF),)

@case("any", "bfloat16", autocast=False)
def statistics_of_a_parameter(fixed):
    """google/CommonLoopUtils#380"""
    def run(scale):
        scale = scale.to(stored(fixed))
        mean = scale.mean()  # culprit
        return (scale.square().mean() - mean.square()).abs().sqrt()  # culprit
    return run, ((1 + torch.randn(768) / 40).to(BF),)

@case("any", "bfloat16", "train", autocast=False)
def forward_and_backward_round_other_logits(fixed):
    """marin-community/marin#8217"""
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, w, y):
            logits = h.float() @ w.float() if fixed else (h @ w).float()  # culprit
            ctx.save_for_backward(h, w, y, logits.logsumexp(1))
            return F.cross_entropy(logits, y)
        @staticmethod
        def backward(ctx, grad):
            h, w, y, total = ctx.saved_tensors
            chances = (h.float() @ w.float() - total[:, None]).exp()  # culprit
            slope = (chances - F.one_hot(y, w.shape[1])) * grad / len(y)
            return None, (h.float().T @ slope).to(w.dtype), None
    w, h = nn.Parameter(torch.randn(16, 40).to(BF) * 4), torch.randn(64, 16).to(BF) * 6
    return lambda h, y: Loss.apply(h, w, y), (h, (h @ w).argmax(1))

@case("any", "bfloat16", "train", autocast=False)
def gradient_of_a_gathered_table(fixed):
    """apache/mxnet#17703"""
    net = nn.ModuleDict({"kinds": nn.Embedding(4, 8), "out": nn.Linear(8, 2)}).to(BF)
    def run(kinds):
        rows = net["kinds"].weight.to(stored(fixed))[kinds]  # culprit
        return net["out"](rows.to(BF)).float().mean()
    return run, (torch.randint(4, (6000,)),)

@case("any", "bfloat16", autocast=False)
def running_sum_step_by_step(fixed):
    """tensorflow/tensorflow#115731"""
    def run(steps):
        place, path = torch.full((4,), 180.0, dtype=stored(fixed)), []  # culprit
        for step in steps:
            place = place + step  # culprit
            path.append(place)
        return torch.stack(path).float() - 180
    return run, (torch.randn(60, 4).to(BF),)

@case("any", "bfloat16", autocast=False)
def expert_bias_follows_the_model(fixed):
    """NVIDIA/Megatron-LM#1482"""
    router = nn.Module()
    router.register_buffer("bias", (0.6 + torch.rand(16)).to(stored(fixed)))
    def run(load):
        router.bias += 1e-3 * torch.sign(load.mean() - load)  # culprit
        return router.bias.clone()
    return run, (torch.rand(16) * 100,)

@case("any", "bfloat16", autocast=False)
def probabilities_cast_before_the_choice(fixed):
    """ViperEkura/AstrAI#57"""
    gate = nn.Linear(32, 32, bias=False)
    nn.init.normal_(gate.weight, std=0.006)
    experts = torch.randn(32, 12).to(BF)
    def run(x):
        chances = gate(x).softmax(-1)
        if not fixed:
            chances = chances.to(experts.dtype)  # culprit
        weights, chosen = torch.topk(chances, 4, dim=-1)  # culprit
        return (weights.to(BF).unsqueeze(-1) * experts[chosen]).sum(1)
    return run, (torch.randn(200, 32),)

@case("any", "bfloat16", autocast=False)
def tokens_counted_in_half(fixed):
    """NVIDIA/Megatron-LM#7081"""
    def run(counts):
        totals = counts.to(stored(fixed)).sum(0)  # culprit
        return torch.sign(totals.mean() - totals) * 1e-3  # culprit
    return run, (torch.randint(620, 660, (64, 32)),)

@case("any", "float16", "train", autocast=False)
def distillation_gradient_is_specified(fixed):
    """ashawkey/stable-dreamfusion#158"""
    class Specify(torch.autograd.Function):
        @staticmethod
        def forward(ctx, latents, wanted):
            ctx.wanted = wanted
            return torch.zeros(1)
        @staticmethod
        def backward(ctx, scale):
            gradient = ctx.wanted / len(ctx.wanted)  # culprit
            return (gradient * scale if fixed else gradient), None  # culprit
    nerf, scaler = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 4)), torch.amp.GradScaler("cpu", init_scale=256.0)
    optimizer = torch.optim.Adam(nerf.parameters())
    def run(points, wanted):
        with torch.autocast("cpu", FP):
            latents = nerf(points).float()
        loss = Specify.apply(latents, wanted).sum() + 0.01 * latents.abs().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()
    return run, (torch.randn(32, 3), torch.randn(32, 4))

@case("any", "float16", "train", autocast=False)
def hook_clips_scaled_gradients(fixed):
    """victorchall/EveryDream2trainer#175"""
    net, scaler = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), torch.amp.GradScaler("cpu", init_scale=4096.0)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    def clip(grad):
        bound = scaler.get_scale() if fixed else 1.0
        return grad.clamp(-bound, bound)  # culprit
    net[0].weight.register_hook(clip)
    def run(x):
        with torch.autocast("cpu", FP):
            loss = (net(x).float() - 1).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()
    return run, (torch.randn(16, 8),)

@case("any", "float16", autocast=False)
def sampling_grid_in_half(fixed):
    """pytorch/pytorch#96429"""
    def run(image, theta):
        grid = F.affine_grid(theta, (1, 1, 24, 24), align_corners=False)
        grid = grid.to(stored(fixed, FP))  # culprit
        return F.grid_sample(image, grid.float(), align_corners=False)
    return run, (torch.randn(1, 1, 512, 512), torch.tensor([[[0.9, 0.1, 0], [-0.1, 0.9, 0]]]))

@case("any", "bfloat16", "train", autocast=False)
def divergence_of_a_good_draft(fixed):
    """vllm-project/speculators#788"""
    target = (torch.randn(16, 200) * 3).to(BF)
    draft = nn.Parameter((target.float() + 0.02 * torch.randn(16, 200)).to(BF))
    def run(target):
        mine = F.log_softmax(draft, -1, dtype=stored(fixed))  # culprit
        theirs = F.softmax(target, -1, dtype=stored(fixed))  # culprit
        return F.kl_div(mine, theirs, reduction="batchmean")  # culprit
    return run, (target,)

@case("any", "bfloat16", autocast=False)
def policy_drift_from_half_log_probabilities(fixed):
    """OpenRLHF/OpenRLHF#634"""
    def chosen(logits, tokens):
        logits = logits.to(stored(fixed))
        return logits.log_softmax(-1).gather(-1, tokens)  # culprit
    def run(policy, reference, tokens):
        return chosen(policy, tokens) - chosen(reference, tokens)  # culprit
    reference = torch.randn(48, 500)
    return run, ((reference + 0.05 * torch.randn(48, 500)).to(BF), reference.to(BF), torch.randint(500, (48, 1)))

@case("any", "bfloat16", autocast=False)
def solver_coefficients_in_half(fixed):
    """finegrain-ai/refiners#449"""
    def run(x, betas):
        kept = torch.cumprod(1 - betas, 0).to(stored(fixed))  # culprit
        noise = (1 - kept[4:12]).sqrt()  # culprit
        return x.float() * noise.float()[:, None]
    return run, (torch.randn(8, 16).to(BF), torch.linspace(8.5e-4, 1.2e-2, 1000))

@case("any", "bfloat16", autocast=False)
def fractional_timesteps(fixed):
    """modelscope/DiffSynth-Studio#562"""
    mlp = nn.Linear(32, 8).to(BF)
    def run(timestep):
        timestep = timestep.to(stored(fixed))  # culprit
        angles = timestep.double()[:, None] * 10000 ** (-torch.arange(16.0).double() / 16)
        return mlp(torch.cat([angles.cos(), angles.sin()], 1).to(BF))
    return run, (torch.tensor([999.3986, 988.4937, 987.1741, 951.3]),)

@case("any", "bfloat16", autocast=False)
def ratio_summed_over_micro_batches(fixed):
    """PrimeIntellect-ai/prime-rl#568"""
    def run(ratios):
        metrics = {"ratio": torch.zeros((), dtype=stored(fixed))}  # culprit
        for batch in ratios:
            metrics["ratio"] += batch.mean()  # culprit
        return metrics["ratio"] / len(ratios)
    return run, ((1 + torch.randn(320, 8) / 100).to(BF),)

@case("any", "bfloat16", autocast=False)
def selection_bias_in_the_default_dtype(fixed):
    """PrimeIntellect-ai/prime-rl#3411"""
    bias, experts = 6 + torch.randn(24) / 20, torch.randn(24, 10)
    def run(scores):
        ranked = scores.sigmoid().to(stored(fixed)) + bias.to(stored(fixed))  # culprit
        return experts[ranked.topk(2).indices].sum(1)  # culprit
    return run, (torch.randn(128, 24),)

@case("any", "bfloat16", autocast=False)
def log_probability_of_a_sure_token(fixed):
    """AI-Hypercomputer/maxtext#5231"""
    def run(logits):
        logits = logits.to(stored(fixed))
        total = logits.logsumexp(-1)  # culprit
        return logits[:, 0] - total  # culprit
    logits = torch.randn(40, 100) + 12
    logits[:, 0] += 8
    return run, (logits.to(BF),)

@case("any", "bfloat16", autocast=False)
def activations_centred_by_a_looped_mean(fixed):
    """jax-ml/ml_dtypes#63"""
    def run(rows):
        total = sum(rows.to(stored(fixed)).unbind(0))  # culprit
        return rows - total / len(rows)
    return run, (torch.rand(700, 4).to(BF),)

@case("any", "bfloat16", autocast=False)
def retention_decay_rounds_to_one(fixed):
    """fkodom/yet-another-retnet#25"""
    def run(values):
        gammas = 1 - torch.tensor([2.0**-9, 2.0**-10], dtype=stored(fixed))  # culprit
        ages = torch.arange(256.0).flip(0)
        return (gammas.float()[:, None] ** ages) @ values.float()
    return run, (torch.rand(256, 8).to(BF),)

@case("any", "float16", autocast=False)
def running_variance_cast_down(fixed):
    """apple/coreai-torch#54"""
    variance = torch.cat([torch.ones(7), torch.tensor([2e5])])
    def run(x):
        spread = variance.to(stored(fixed, FP))  # culprit
        return (x * torch.rsqrt(spread + 1e-5)).half()
    return run, ((torch.randn(16, 8) * variance.sqrt()).half(),)

@case("any", "bfloat16", autocast=False)
def rotation_angles_of_a_long_clip(fixed):
    """Stability-AI/stable-audio-3#81"""
    def run(q, rates):
        angles = torch.outer(torch.arange(4000.0, 4032), rates).to(stored(fixed))  # culprit
        left, right = q.chunk(2, -1)
        return torch.cat([left * angles.cos() - right * angles.sin(), right * angles.cos() + left * angles.sin()], -1)
    return run, (torch.randn(32, 16).to(BF), 10000 ** (-torch.arange(8.0) / 8))

@case("any", "bfloat16", autocast=False)
def nearest_code_by_expanded_distance(fixed):
    """xingchensong/S3Tokenizer#28"""
    codes = (3 + torch.randn(64, 16) / 2).to(BF)
    def run(x):
        x, book = x.to(stored(fixed)), codes.to(stored(fixed))
        far = x.square().sum(1, keepdim=True) - 2 * x @ book.T + book.square().sum(1)  # culprit
        return far.argmin(1)  # culprit
    return run, ((3 + torch.randn(200, 16) / 2).to(BF),)
