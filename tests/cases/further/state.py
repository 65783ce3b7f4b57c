"""The state of autocast, the optimizer step, the compiler and waste."""
import torch
import torch.nn.functional as F
from torch import nn
from programs import case

from torch.utils.checkpoint import checkpoint

@case("autocast-wrong-device", "bfloat16", fixed=dict(rules="cuda"))
def island_for_cuda(fixed):
    def run(positions, rates):
        with torch.cuda.amp.autocast(enabled=False):  # culprit
            angles = positions @ rates
        return angles.cos()
    return run, (torch.arange(2000.0, 2008)[:, None], torch.rand(1, 4))

@case("autocast-wrong-device", "float16", autocast=False)
def decorator_for_cuda(fixed):
    fc = nn.Linear(4, 4)
    @torch.autocast("cpu" if fixed else "cuda", torch.float16)  # culprit
    def run(x):
        return fc(x)
    return run, (torch.randn(3, 4),)

@case("backward-inside-autocast", "bfloat16", "train", backward_in_autocast=True, fixed=dict(backward_in_autocast=False))
def island_differentiated_in_half(fixed):
    body, head = nn.Linear(4, 4), nn.Linear(4, 2)
    def run(x):
        h = body(x)
        with torch.autocast("cpu", enabled=False):
            return head(h.float())  # culprit
    return run, (torch.randn(3, 4),)

@case("stale-weight-cache", "bfloat16", "train", autocast=False)
def region_around_the_whole_loop(fixed):
    fc = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(fc.parameters(), lr=0.1)
    def run(x):
        with torch.autocast("cpu", cache_enabled=not fixed):  # culprit
            for _ in range(3):
                loss = (fc(x) - 1).pow(2).mean()  # culprit
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()  # culprit
        return loss
    return run, (torch.randn(8, 4),)

@case("stale-weight-cache", "float16")
def data_is_replaced(fixed):
    conv, other = nn.Conv1d(2, 2, 1), torch.randn(2, 2, 1)
    def run(x):
        before = conv(x)
        conv.weight.data = other  # culprit
        if fixed:
            torch.clear_autocast_cache()
        return before, conv(x)  # culprit
    return run, (torch.randn(1, 2, 5),)

@case("recompute-differs", "bfloat16", "train")
def branch_on_a_flag_that_changes(fixed):
    fc, flags = nn.Linear(4, 4), {}
    def block(x):
        with torch.autocast("cpu", enabled=flags["mixed"]):  # culprit
            return fc(x).tanh()  # culprit
    def run(x):
        flags["mixed"] = True
        y = checkpoint(block, x, use_reentrant=False)  # culprit
        flags["mixed"] = fixed
        return y
    return run, (torch.randn(3, 4, requires_grad=True),)

@case(None, "bfloat16")
def weights_swapped_and_restored(fixed):
    fc = nn.Linear(4, 4)
    def run(x):
        first, keep = fc(x), fc.weight.detach().clone()
        fc.weight.data.zero_()
        fc.weight.data.copy_(keep)
        return first + fc(x)
    return run, (torch.randn(3, 4),)

@case(None, "float16", "train", rules="cuda")
def both_kinds_of_checkpoint(fixed):
    block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.2), nn.Linear(4, 4))
    def run(x):
        return checkpoint(block, checkpoint(block, x, use_reentrant=True), use_reentrant=False)
    return run, (torch.randn(9, 4, requires_grad=True),)

@case(None, "bfloat16", "train", autocast=False)
def regions_that_are_off_on_purpose(fixed):
    fc = nn.Linear(4, 4)
    def run(x):
        with torch.autocast("cuda", enabled=False):
            h = fc(x)
        with torch.autocast("cpu"), torch.autocast("cuda"):
            return fc(h)
    return run, (torch.randn(3, 4),)

def training(step, dtype=torch.float32):
    fc, scaler = nn.Linear(8, 2).to(dtype), torch.amp.GradScaler("cpu", init_scale=512.0)
    optimizer = torch.optim.SGD(fc.parameters(), lr=0.1)
    def loss(x):
        with torch.autocast("cpu", torch.float16):
            return F.mse_loss(fc(x), x[:, :2])
    return lambda x: step(fc, optimizer, scaler, lambda: loss(x)), (torch.randn(16, 8),)

@case("clip-before-unscale", "float16", "train", autocast=False)
def clipping_by_value(fixed):
    def step(fc, optimizer, scaler, loss):
        scaler.scale(loss()).backward()
        if fixed:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(fc.parameters(), 0.5)  # culprit
        scaler.step(optimizer)
        scaler.update()
    return training(step)

@case("clip-before-unscale", "float16", "train", autocast=False)
def clipping_by_hand_then_unscale(fixed):
    def step(fc, optimizer, scaler, loss):
        scaler.scale(loss()).backward()
        for p in () if fixed else fc.parameters():
            p.grad.data.clamp_(-1, 1)  # culprit
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
    return training(step)

@case("step-without-unscale", "float16", "train", autocast=False)
def optimizer_steps_by_itself(fixed):
    def step(fc, optimizer, scaler, loss):
        scaler.scale(loss()).backward()
        scaler.step(optimizer) if fixed else optimizer.step()  # culprit
    return training(step)

@case("scaler-order", "float16", "train", autocast=False)
def update_is_missing(fixed):
    def step(fc, optimizer, scaler, loss):
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(loss()).backward()
            scaler.step(optimizer)  # culprit
            if fixed:
                scaler.update()
    return training(step)

@case("scaler-order", "float16", "train", autocast=False)
def unscale_amid_accumulation(fixed):
    def step(fc, optimizer, scaler, loss):
        for index in range(2):
            scaler.scale(loss()).backward()
            if index == fixed:
                scaler.unscale_(optimizer)  # culprit
        scaler.step(optimizer)
    return training(step)

@case("scaler-half-parameters", "float16", "train", autocast=False)
def unscale_of_half_parameters(fixed):
    def step(fc, optimizer, scaler, loss):
        scaler.scale(loss()).backward()
        scaler.unscale_(optimizer)  # culprit
    return training(step, torch.float32 if fixed else torch.float16)

@case(None, "float16", "train", autocast=False)
def bound_multiplied_by_the_scale(fixed):
    def step(fc, optimizer, scaler, loss):
        for _ in range(2):
            scaler.scale(loss()).backward()
        for p in fc.parameters():
            p.grad.div_(2)
        nn.utils.clip_grad_norm_(fc.parameters(), 0.5 * scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    return training(step)

@case("compile-backward-autocast", "bfloat16", "train", autocast=False)
def compiled_block_with_an_island(fixed):
    body, head = nn.Linear(4, 4), nn.Linear(4, 2)
    def block(x):
        with torch.autocast("cpu", enabled=False):
            return head(x.float())  # culprit
    compiled = torch.compile(block, backend="aot_eager")
    def run(x):
        with torch.autocast("cpu"):
            h = body(x)
            if not fixed:
                return compiled(h)  # culprit
        return compiled(h)
    return run, (torch.randn(3, 4),)

@case("compile-dtype-differs", "bfloat16", backend="aot_eager")
def other_path_while_compiling(fixed):
    w = torch.randn(4, 4)
    def run(x):
        y = (x[..., None] * w).sum(1) if torch.compiler.is_compiling() else x @ w  # culprit
        return y.float() if fixed else y
    return run, (torch.randn(3, 4),)

@case("compile-fails", "bfloat16", backend="aot_eager")
def half_only_while_compiling(fixed):
    w = torch.randn(4, 4)
    def run(x):
        y = x @ w if torch.compiler.is_compiling() and not fixed else x * 2
        return torch.lerp(x, y, 0.5)  # culprit
    return run, (torch.randn(3, 4),)

@case(None, "float16", "train", backend="aot_eager", rules="cuda")
def compiled_block(fixed):
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 2)), (torch.randn(6, 8),)

@case("promotion", "bfloat16", "train")
def float32_mask_widens_the_scores(fixed):
    fc = nn.Linear(8, 8)
    def run(x, mask):
        scores = fc(x) @ x.mT
        scores = scores + (mask.to(scores.dtype) if fixed else mask)  # culprit
        return scores.softmax(-1) @ x
    return run, (torch.randn(4, 64, 8), torch.randn(64, 64))

@case("promotion", "bfloat16")
def cache_starts_as_float32(fixed):
    fc = nn.Linear(16, 16)
    def run(x):
        keys = torch.zeros(0, 16, dtype=torch.bfloat16 if fixed else None)  # culprit
        for token in x:
            keys = torch.cat([keys, fc(token[None])])  # culprit
        return keys
    return run, (torch.randn(24, 16),)

@case("repeated-cast", "bfloat16", autocast=False)
def region_inside_the_loop(fixed):
    cell = nn.Linear(64, 64)
    def run(h):
        with torch.autocast("cpu") if fixed else torch.no_grad():
            for _ in range(8):
                with torch.autocast("cpu"):  # culprit
                    h = cell(h).tanh()  # culprit
        return h
    return run, (torch.randn(1, 64),)

@case("repeated-cast", "bfloat16", "train")
def one_activation_for_many_heads(fixed):
    heads = nn.ModuleList(nn.Linear(32, 2) for _ in range(6))
    def run(x):
        x = x.bfloat16() if fixed else x
        return [head(x) for head in heads]  # culprit
    return run, (torch.randn(128, 32),)
