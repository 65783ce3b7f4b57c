"""Code that was written for a GPU, under imitated rules."""

import io
import types
import warnings

import pytest
import torch
from helpers import line_of, one, rows
from torch import nn
from torch.amp import GradScaler
from torch.utils.checkpoint import checkpoint

import ampexplore as ax
from ampexplore.runtime.emulation import emulating

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="about machines with no GPU"),
    pytest.mark.filterwarnings("ignore:.*CUDA is not available", "ignore::FutureWarning"),
]
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def capture(fn, *args, **settings):
    run = ax.capture(fn, args or torch.randn(4, 4, requires_grad=True), rules="cuda", **settings)
    if run.exception:
        raise run.exception
    return run


def said(run):
    return "\n".join(run.notes())


def matmul_dtypes(run, stage):
    return [row.out_dtypes[0] for row in run.table(stage).itertuples() if row.op == "aten.mm.default"]


def moves(x):
    gpu = torch.device("cuda", 0)
    x = x.cuda().cuda(0, non_blocking=True).to("cuda").to("cuda:1", F32).to(0).to(device=gpu).to(gpu)
    x = x + torch.ones(4, device="cuda") + torch.tensor([1.0], device=0) + x.new_zeros(4, device=gpu)
    x = x + torch.zeros_like(x, device=torch.cuda.current_device())
    with torch.autocast("cuda", dtype=BF16):
        return (x @ x).softmax(-1).to("cuda", F16)


def test_tensors_go_where_the_code_sends_them_in_every_stage():
    x = torch.randn(4, 4, requires_grad=True)
    run = capture(moves, x, autocast=False)
    y = (x + 1 + 1).bfloat16()
    assert torch.equal(run.output, (y.float() @ y.float()).bfloat16().float().softmax(-1).half())
    assert matmul_dtypes(run, "aot_forward") == ["bfloat16"]
    assert matmul_dtypes(run, "aot_backward") == ["bfloat16"] * 2
    assert run.graph_breaks().empty


def test_dynamo_gets_the_graph_that_it_would_on_the_device():
    def fn(x):
        return torch.relu(x + 1)[0] @ x

    assert (
        capture(fn).fx("dynamo")[0].code == ax.capture(fn, torch.randn(4, 4, requires_grad=True)).fx("dynamo")[0].code
    )


def test_modules_generators_files_and_old_tensor_types():
    def fn(x):
        layer = nn.Linear(4, 4, device="cuda").cuda().to("cuda").to(0).to(torch.device(0), F32)
        generator = torch.Generator("cuda").manual_seed(3)
        assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
        torch.save(torch.ones(4), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cuda:0")
        with torch.device("cuda"):
            made = torch.ones(4, pin_memory=True).pin_memory() + torch.cuda.FloatTensor([1.0])
        halves = x.type(torch.cuda.HalfTensor), x.type("torch.cuda.HalfTensor")
        return torch.randn(3, generator=generator, device="cuda"), layer(x), loaded + made, *halves

    drawn, lowered, total, *halves = capture(fn).output
    assert torch.equal(drawn, torch.randn(3, generator=torch.Generator().manual_seed(3)))
    assert total.tolist() == [3.0] * 4
    assert [tensor.dtype for tensor in (lowered, *halves)] == [F16] * 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_device_may_be_named_in_backward(reentrant):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 3

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.full((), 3.0, device="cuda")

    def fn(x):
        y = checkpoint(lambda t: (t @ torch.eye(4, device="cuda")).exp(), x, use_reentrant=reentrant)
        Triple.apply(y).sum().backward()

    recomputed = rows(capture(fn).table(), phase="recompute", op="aten.exp.default")
    assert [row.out_dtypes for row in recomputed] == [("float32",)]


def test_custom_fwd_and_the_old_amp_names():
    seen = []

    class InFloat32(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=F32)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @torch.cuda.amp.custom_bwd
        def backward(ctx, gradient):
            return gradient @ gradient

    class Follows(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda")
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            return gradient @ gradient

    def fn(x):
        with torch.cuda.amp.autocast(dtype=BF16):
            seen.append(torch.is_autocast_enabled())
            return Follows.apply(InFloat32.apply(x @ x))

    run = capture(fn, autocast=False)
    expected = ["bfloat16", "float32", "bfloat16", "bfloat16", "float32", "bfloat16", "bfloat16"]
    assert seen == [True] and matmul_dtypes(run, "eager") == expected
    assert one(run.table(), reason="custom_fwd").out_dtypes == ("float32",)
    assert matmul_dtypes(run, "aot_forward") == expected[:3]


USE_AMP = True
with warnings.catch_warnings():
    warnings.simplefilter("ignore")

    @torch.autocast("cuda", dtype=BF16)
    def lowered(x):
        return x @ x

    @torch.no_grad()
    @torch.cuda.amp.autocast(enabled=USE_AMP)
    def lowered_by_a_flag(x):
        return x @ x

    @torch.autocast("cuda", enabled=False)
    def island(x):
        return x @ x

    STORED = torch.amp.autocast(device_type="cuda", dtype=BF16)
    STORED_OFF = torch.amp.autocast("cuda", enabled=not USE_AMP)


def test_regions_made_before_the_capture_do_what_their_source_says():
    def fn(x):
        with STORED:
            stored, kept = x @ x, island(x)
            with STORED_OFF:
                off = x @ x
        return lowered(x), lowered_by_a_flag(x), stored, kept, off

    run = capture(fn, autocast=False)
    assert [tensor.dtype for tensor in run.output] == [BF16, F16, BF16, F32, F32]
    assert "made before the capture" not in said(run)
    assert matmul_dtypes(run, "aot_forward") == matmul_dtypes(run, "eager")[:5]
    assert not STORED._enabled and lowered(torch.ones(2, 2)).dtype is F32


def test_a_region_whose_source_does_not_tell_is_reported():
    def fn(x, regions):
        with regions[0]:
            return x @ x

    scope = {"torch": torch}
    exec("regions = [torch.autocast('cuda')]", scope)
    run = capture(fn, torch.ones(2, 2), scope["regions"], autocast=False)
    assert run.output.dtype is F16
    assert f"entered at test_gpu_code.py:{line_of(fn, 'with regions')} was made before the capture" in said(run)


def train(model, optimizer, scaler):
    with torch.autocast("cuda"):
        loss = model(torch.ones(2, 4, device="cuda")).mean()
    scaler.scale(loss).backward()
    scaled = model.bias.grad.clone()
    scaler.step(optimizer)
    scaler.update()
    return scaled


@pytest.mark.parametrize("made", ["before", "inside", "off"])
def test_a_scaler_for_cuda_scales(made):
    model = nn.Linear(4, 1)
    optimizer, bias = torch.optim.SGD(model.parameters(), lr=0.5), model.bias.item()
    early = torch.amp.GradScaler("cuda", init_scale=2.0**7)
    off = torch.cuda.amp.GradScaler(enabled=False)
    with ax.record(rules="cuda"):
        inside = torch.cuda.amp.GradScaler(init_scale=32.0)
        scaled = train(model, optimizer, {"before": early, "inside": inside, "off": off}[made])
    assert scaled.item() == {"before": 128, "inside": 32, "off": 1}[made]
    assert model.bias.item() == pytest.approx(bias - 0.5)
    assert not early.is_enabled()


def test_a_scalers_arguments_are_found_however_it_was_assigned():
    first, (second, model) = GradScaler(init_scale=2.0), (GradScaler(init_scale=4.0), nn.Linear(1, 1))
    model.scaler = third = GradScaler(init_scale=8.0)
    by_name = {"generator": GradScaler(init_scale=16.0)}
    listed = [GradScaler(init_scale=32.0) for _ in range(2)]
    state = types.SimpleNamespace(scaler=GradScaler(init_scale=64.0))
    scalers = first, second, third, by_name["generator"], listed[1], state.scaler
    run = capture(lambda x: [one.get_scale() for one in scalers], mode="no_grad")
    assert run.output == [2, 4, 8, 16, 32, 64] and "made before the capture" not in said(run)


def test_a_scaler_in_a_closure_is_not_taken_for_another_functions():
    def build():
        scaler = GradScaler(init_scale=4.0)
        return lambda x: scaler.get_scale()

    def build_another():
        scaler = GradScaler(init_scale=8.0)
        return lambda x: scaler.get_scale()

    assert [capture(make(), mode="no_grad").output for make in (build, build_another)] == [4, 8]


def test_loss_scale_takes_a_scaler_that_has_turned_itself_off():
    scaler = torch.amp.GradScaler(init_scale=64.0)
    run = capture(lambda x: x.sum(), loss_scale=scaler)
    assert run.table().query("phase == 'backward'").max_abs.max() == 64


def test_the_common_calls_of_torch_cuda():
    def fn(x):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = BF16 if torch.cuda.is_bf16_supported() else F16
        torch.cuda.synchronize()
        with torch.autocast("cuda", dtype=dtype, enabled=device == "cuda"):
            return x.to(device) @ x

    def timed(x):
        start, end, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Event(True), torch.cuda.Stream()
        torch.cuda.set_device(0)
        torch.cuda.manual_seed_all(0)
        start.record()
        with torch.cuda.device(0), torch.cuda.stream(stream), torch.cuda.nvtx.range("step"):
            y = fn(x)
            y.record_stream(stream)
        torch.cuda.current_stream().wait_stream(stream)
        end.record()
        torch.cuda.empty_cache()
        return y, start.elapsed_time(end) > 0, torch.cuda.max_memory_allocated()

    run = capture(timed, autocast=False)
    assert (run.output[0].dtype, *run.output[1:]) == (BF16, True, 0)
    assert f"max_memory_allocated() at test_gpu_code.py:{line_of(timed, 'return y')} got a made-up" in said(run)
    compiled = capture(fn, autocast=False)
    assert matmul_dtypes(compiled, "aot_forward") == ["bfloat16"] and compiled.graph_breaks().empty


def test_a_float32_region_casts_up():
    def fn(h, weight):
        with torch.autocast("cuda", dtype=F32):
            promoted = torch.addcmul(h, h, h)
        with torch.autocast(h.device.type, dtype=F32):
            return promoted, h @ weight

    run = capture(fn, torch.full((4, 4), 300.0, dtype=F16), torch.full((4, 4), 100.0, requires_grad=True))
    assert [(y.dtype, y[0, 0].item()) for y in run.output] == [(F32, 300 + 300 * 300), (F32, 4 * 300 * 100)]
    assert matmul_dtypes(run, "aot_forward") == ["float32"]


NO_GPU = "cuda" if torch.cuda.is_available() else "cpu"


def made_on_the_default_device(x):
    with torch.device("cuda"):
        return torch.ones(4, 4) + x.cuda().sum().item()


@pytest.mark.parametrize(
    ("place", "dtype"),
    [
        (lambda x: x.cpu(), F32),
        (lambda x: x.to("cpu"), F32),
        (lambda x: x.to(torch.device("cpu"), F32), F32),
        (lambda x: torch.ones(4, 4, device="cpu"), F32),
        (lambda x: torch.cat([x.cpu().t() + 1])[:4].detach(), F32),
        (lambda x: torch.ones(4, 4, device=x.cpu().device), F32),
        (lambda x: x.type_as(x.cpu()), F32),
        (lambda x: nn.Linear(4, 4).cpu().weight, F32),
        (lambda x: nn.Linear(4, 4).to("cpu").weight, F32),
        (lambda x: (x.cuda(), torch.ones(4, 4) + 1)[1], F32),
        (lambda x: (x.cuda(), nn.Linear(4, 4).weight)[1], F32),
        (lambda x: torch.ones(4, 4) + 1, F16),
        (lambda x: torch.ones(4, 4).cuda(), F16),
        (lambda x: torch.ones(4, 4).type(torch.cuda.FloatTensor) + x.cuda().sum().item(), F16),
        (lambda x: torch.ones(4, 4) + x.cuda(), F16),
        (lambda x: nn.Linear(4, 4).to("cuda").weight, F16),
        (made_on_the_default_device, F16),
        (lambda x: (x.cpu(), x)[1], F16),
        (lambda x: x.cpu().cuda(), F16),
        (lambda x: x.cpu().to(x.device), F16),
        (lambda x: x.cpu().to(x), F16),
        (lambda x: x.cpu().to(x.device.type), F16),
        (lambda x: x.to(NO_GPU), F16),
        (lambda x: torch.ones(4, 4, device=x.device), F16),
        (lambda x: x.sum().cpu() * x, F16),
        (lambda x: x[torch.arange(4, device="cpu")], F16),
        (lambda x: x.clone().copy_(x.cpu()), F16),
        (lambda x: nn.Linear(4, 4).cpu().to("cuda").weight, F16),
        (lambda x: nn.utils.rnn.pack_padded_sequence(x[:, None], torch.tensor([4]).cpu()).data, F16),
    ],
)
def test_autocast_leaves_alone_what_the_code_keeps_on_the_cpu(place, dtype):
    def fn(x):
        y = place(x)
        return y @ y

    run = capture(fn)
    assert run.output.dtype is dtype
    assert [finding.check for finding in run.findings if finding.severity != "note"] == []


def test_a_loss_on_the_cpu_is_not_banned_and_is_reported():
    def fn(x):
        return nn.functional.binary_cross_entropy(x.sigmoid().cpu(), torch.ones(4, 4))

    run = capture(fn, x := torch.randn(4, 4, requires_grad=True))
    assert torch.allclose(run.output, -x.sigmoid().log().mean())
    assert f"test_gpu_code.py:{line_of(fn, 'return')} computes with a tensor that it keeps on the CPU" in said(run)


def test_a_script_that_is_written_for_the_cpu_still_gets_the_rules():
    def fn(x):
        with torch.autocast("cpu", BF16):
            y = x.to("cpu") @ x
            return y, y.exp()

    assert [y.dtype for y in capture(fn, autocast=False).output] == [BF16, F32]


def test_a_model_that_a_capture_moves_to_the_cpu_is_put_back():
    layer = nn.Linear(4, 4)
    address = layer.weight.data_ptr()
    assert capture(lambda x: layer.cpu()(x.cpu())).output.dtype is F32
    assert layer.weight.data_ptr() == address and capture(layer).output.dtype is F16


def test_branches_on_the_device_are_reported_by_line():
    def fn(x):
        x = x * 2 if x.is_cuda else x
        x = x * 2 if x.device.type == "cuda" else x
        with torch.autocast("cpu", enabled=False):
            x = x + torch.ones(4, device=x.device)
        with torch.autocast(x.device.type, enabled=False):
            return x @ x

    first = line_of(fn, "is_cuda")
    text = said(capture(fn))
    assert f"The code at test_gpu_code.py:{first}, test_gpu_code.py:{first + 1} asks whether" in text
    assert f'The autocast region at test_gpu_code.py:{first + 2} names "cpu"' in text


@pytest.mark.parametrize(
    ("fn", "note"),
    [
        (lambda x: torch.cuda.CUDAGraph(), "needs a real CUDA device"),
        (lambda x: torch.fft.rfft(x @ x), "a kernel that the CPU lacks"),
        (lambda x: torch.fft.rfft(x @ x), "may not do so on the real device. CUDA has float16 FFTs"),
    ],
)
def test_an_error_of_the_imitation_is_called_so(fn, note):
    run = ax.capture(fn, torch.ones(4, 4), rules="cuda")
    assert run.exception and note in said(run)


def test_gpu_code_under_the_cpus_rules_is_told_of_the_imitation():
    assert "asks for a GPU. With rules='cuda'" in said(ax.capture(moves, torch.ones(4, 4)))


def test_the_transformer_fast_path_stays_open_without_autocast():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    run = capture(layer, torch.randn(1, 3, 8), autocast=False, mode="no_grad")
    assert one(run.table(), op="aten._transformer_encoder_layer_fwd.default").may_differ


def test_standing_in_works_alone_and_nested_and_leaves_torch_as_it_was():
    owners = (torch, torch.cuda, torch.cuda.nvtx, torch.autocast, torch.amp.GradScaler, torch.overrides)
    capture(moves)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), emulating("cuda") as remarks:
        assert not torch.ones(2).cuda().is_cuda
        kept = torch.cuda.is_available
        with ax.record(rules="cuda") as run:
            moves(torch.ones(4, 4))
        assert torch.zeros(1, device="cuda").is_cpu and kept()
        raise KeyError
    assert len(remarks.sentences()) == 1 and "asks whether" not in said(run)
    assert [dict(vars(owner)) for owner in owners] == before and not kept()
    assert (torch.get_autocast_dtype("cpu"), torch._C._len_torch_function_stack()) == (BF16, 0)
