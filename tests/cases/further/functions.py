"""Custom autograd Functions."""
import torch
import torch.nn.functional as F
from torch import nn
from programs import case

from torch.amp import custom_bwd, custom_fwd

def maybe(decorator, on):
    return decorator if on else lambda method: method

@case("function-backward-autocast", "bfloat16", "train")
def forward_decorated_alone(fixed):
    class Conv(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu")
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return F.conv1d(x, w)

        @staticmethod
        @maybe(custom_bwd(device_type="cpu"), fixed)
        def backward(ctx, g):  # culprit
            x, w = ctx.saved_tensors
            return F.conv_transpose1d(g, w), None  # culprit
    return Conv.apply, (torch.randn(2, 3, 9, requires_grad=True), torch.randn(4, 3, 3))

@case("function-wrong-decorator", "float16", "train")
def backward_decorated_alone(fixed):
    class Double(torch.autograd.Function):
        @staticmethod
        @maybe(custom_fwd(device_type="cpu"), fixed)
        def forward(ctx, x):  # culprit
            return x * 2

        @staticmethod
        @custom_bwd(device_type="cpu")  # culprit
        def backward(ctx, g):
            return g * 2
    fc = nn.Linear(4, 4)
    return lambda x: Double.apply(fc(x)), (torch.randn(3, 4),)

@case("function-wrong-device", "bfloat16", "train", fixed=dict(rules="cuda"))
def deprecated_decorators_on_a_cpu(fixed):
    class Mix(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd  # culprit
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return torch.einsum("bi,io->bo", x, w)

        @staticmethod
        @torch.cuda.amp.custom_bwd  # culprit
        def backward(ctx, g):
            return torch.einsum("bo,io->bi", g, *ctx.saved_tensors), None
    return Mix.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(4, 5))

@case("function-needs-cast-inputs", "bfloat16", "train")
def kernel_takes_float32_only(fixed):
    class Kernel(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32 if fixed else None)  # culprit
        def forward(ctx, x):
            assert x.dtype == torch.float32, "the kernel is built for float32"  # culprit
            return x.relu()

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            return g
    fc = nn.Linear(4, 4)
    return lambda x: Kernel.apply(fc(x)), (torch.randn(3, 4),)

@case("function-needs-cast-inputs", "bfloat16", "train")
def numpy_inside(fixed):
    class Sort(torch.autograd.Function):
        @staticmethod
        @maybe(custom_fwd(device_type="cpu", cast_inputs=torch.float32), fixed)
        def forward(ctx, x):
            return torch.from_numpy(x.detach().numpy().clip(-1, 1))  # culprit

        @staticmethod
        def backward(ctx, g):
            return g
    fc = nn.Linear(4, 4)
    return lambda x: Sort.apply(fc(x)), (torch.randn(3, 4),)

@case("function-cast-inputs-idle", "float16", "train", autocast=False)
def applied_after_the_region(fixed):
    class TruncExp(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32)  # culprit
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.exp()  # culprit

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].clamp(max=2).exp()
    fc = nn.Linear(4, 4)
    def run(x):
        with torch.autocast("cpu", torch.float16):
            h = fc(x) + 12
        return TruncExp.apply(h.float() if fixed else h)  # culprit
    return run, (torch.randn(3, 4),)

@case("function-wrong-decorator", "bfloat16", "train")
def decorators_with_setup_context(fixed):
    class Split(torch.autograd.Function):
        @staticmethod
        @maybe(custom_fwd(device_type="cpu"), not fixed)  # culprit
        def forward(x):
            return x * 3

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        @maybe(custom_bwd(device_type="cpu"), not fixed)  # culprit
        def backward(ctx, g):
            return g * 3
    return Split.apply, (torch.randn(3, requires_grad=True),)

@case("recompute-differs", "bfloat16", "train")
def replay_in_float32(fixed):
    class Replay(torch.autograd.Function):
        @staticmethod
        @maybe(custom_fwd(device_type="cpu"), fixed)
        def forward(ctx, block, x):
            ctx.block, ctx.x = block, x
            return block(x)

        @staticmethod
        @maybe(custom_bwd(device_type="cpu"), fixed)
        def backward(ctx, g):  # culprit
            x = ctx.x.detach().requires_grad_()
            with torch.enable_grad():
                y = ctx.block(x)  # culprit
            torch.autograd.backward(y, g.to(y.dtype))
            return None, x.grad
    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    return lambda x: Replay.apply(block, x), (torch.randn(4, 8, requires_grad=True),)

@case("overflow", "float16", "train")
def overflow_in_a_handwritten_backward(fixed):
    class Log(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu", cast_inputs=torch.float32 if fixed else None)
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (1 + x * x).log()  # culprit

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * 2 * x / (1 + x * x)
    fc = nn.Linear(4, 4)
    return lambda x: Log.apply(fc(x)), (torch.randn(3, 4) * 900,)

@case(None, "bfloat16", "train")
def gradient_in_another_dtype(fixed):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor, name):
            ctx.factor = factor
            return x * factor

        @staticmethod
        def backward(ctx, g):
            return g.float() * ctx.factor, None, None
    fc = nn.Linear(4, 4)
    return lambda x: Scale.apply(fc(x), 0.5, "half"), (torch.randn(3, 4),)

@case(None, "float16", "train", rules="cuda")
def backward_casts_for_itself(fixed):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return g @ w.T.to(g.dtype), x.T.to(g.dtype) @ g
    return Linear.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True))
