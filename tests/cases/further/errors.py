"""Exceptions."""
import torch
import torch.nn.functional as F
from torch import nn
from programs import case

@case("in-place-or-out", "bfloat16")
def addmm_in_place(fixed):
    fc, w = nn.Linear(6, 6), torch.randn(6, 6)
    def run(x):
        h = fc(x)
        return h.addmm(x, w) if fixed else h.addmm_(x, w)  # culprit
    return run, (torch.randn(4, 6),)

@case("dtype-mismatch", "bfloat16", "train")
def image_tokens_scattered_into_text(fixed):
    embed, project = nn.Embedding(10, 8), nn.Linear(5, 8)
    def run(ids, patches):
        text, image = embed(ids), project(patches)
        return text.masked_scatter((ids == 0)[:, None], image.to(text.dtype) if fixed else image)  # culprit
    return run, (torch.tensor([3, 0, 0, 7]), torch.randn(2, 5))

@case("dtype-mismatch", "float16")
def lerp_towards_a_buffer(fixed):
    fc, memory = nn.Linear(6, 6), torch.randn(4, 6)
    def run(x):
        new = fc(x)
        return torch.lerp(memory, new.float() if fixed else new, 0.1)  # culprit
    return run, (torch.randn(4, 6),)

@case("dtype-mismatch", "bfloat16")
def float16_cache_under_bfloat16(fixed):
    fc, cache = nn.Linear(6, 6), torch.zeros(8, 6, dtype=torch.bfloat16 if fixed else torch.float16)
    def run(x, slots):
        return cache.index_copy(0, slots, fc(x))  # culprit
    return run, (torch.randn(2, 6), torch.tensor([1, 5]))

@case("half-outside-autocast", "bfloat16", "train", autocast=False)
def head_after_the_region(fixed):
    body, head = nn.Conv2d(2, 4, 3), nn.Conv2d(4, 1, 1)
    def run(x):
        with torch.autocast("cpu"):
            features = body(x).relu()
        return head(features.float() if fixed else features)  # culprit
    return run, (torch.randn(1, 2, 6, 6),)

@case("half-outside-autocast", "float16", autocast=False)
def half_model_and_a_float32_table(fixed):
    fc = nn.Linear(4, 4).half()
    def run(x):
        x = x + torch.linspace(0, 1, 4, dtype=x.dtype if fixed else None)  # culprit
        return fc(x)  # culprit
    return run, (torch.randn(3, 4).half(),)

@case("float64-operand", "bfloat16", "train")
def float64_class_weights(fixed):
    fc, weights = nn.Linear(4, 3), torch.tensor([1, 2, 3], dtype=torch.float32 if fixed else torch.float64)
    def run(x, y):
        return F.cross_entropy(fc(x), y, weight=weights)  # culprit
    return run, (torch.randn(5, 4), torch.randint(3, (5,)))

@case("banned-op", "bfloat16", "train", rules="cuda")
def functional_bce(fixed):
    fc = nn.Linear(4, 3)
    def run(x, y):
        if fixed:
            return F.binary_cross_entropy_with_logits(fc(x), y)
        return F.binary_cross_entropy(fc(x).sigmoid().float(), y)  # culprit
    return run, (torch.randn(5, 4), torch.rand(5, 3))

@case("no-half-kernel", "bfloat16")
def numpy_of_bfloat16(fixed):
    fc = nn.Linear(4, 3)
    def run(x):
        y = fc(x)
        return (y.float() if fixed else y).numpy()  # culprit
    return run, (torch.randn(5, 4),)

@case("no-half-kernel", "bfloat16", rules="cuda")
def fft_of_a_convolution(fixed):
    conv = nn.Conv1d(2, 2, 3)
    def run(x):
        h = conv(x)
        return torch.fft.rfft(h.float() if fixed else h).abs()  # culprit
    return run, (torch.randn(1, 2, 18),)

@case("no-half-kernel", "bfloat16", rules="cuda")
def quantile_of_activations(fixed):
    fc = nn.Linear(4, 8)
    def run(x):
        q = fc(x).view(-1, 4, 2)
        return torch.quantile(q.float() if fixed else q, 0.9)  # culprit
    return run, (torch.randn(5, 4),)

@case("no-half-kernel", "float16", rules="cuda")
def determinant(fixed):
    fc = nn.Linear(4, 9)
    def run(x):
        m = fc(x).view(-1, 3, 3)
        return torch.linalg.det(m.float() if fixed else m)  # culprit
    return run, (torch.randn(5, 4),)

@case("precision-exception", "bfloat16", rules="cuda")
def kernel_wants_half_after_a_norm(fixed):
    fc, norm = nn.Linear(8, 8), nn.LayerNorm(8)
    def run(x):
        q = norm(fc(x))  # culprit
        if (q.bfloat16() if fixed else q).dtype == torch.float32:
            raise RuntimeError("this attention kernel supports only fp16 and bf16")  # culprit
        return q
    return run, (torch.randn(5, 8),)

@case("unrelated-exception", "bfloat16", "train")
def wrong_shape(fixed):
    fc = nn.Linear(4, 3)
    def run(x):
        return fc(x) + torch.ones(3 if fixed else 4)  # culprit
    return run, (torch.randn(5, 4),)

@case("unrelated-exception", "bfloat16")
def float_indices(fixed):
    fc, table = nn.Linear(4, 3), nn.Embedding(9, 2)
    def run(x):
        ids = fc(x).abs().round()
        return table(ids.long() if fixed else ids)  # culprit
    return run, (torch.randn(5, 4),)

@case("constant-out-of-range", "bfloat16")
def float32_minimum_in_bfloat16(fixed):
    def run(q, mask):
        scores = q @ q.mT
        return scores.masked_fill_(mask, torch.finfo(scores.dtype if fixed else q.dtype).min).softmax(-1)  # culprit
    return run, (torch.randn(4, 4), torch.ones(4, 4).triu(1).bool())
