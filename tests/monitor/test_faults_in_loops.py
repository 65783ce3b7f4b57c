"""`ampexplore run` sees the fault in loops as people write them, and accuses no healthy one."""

import re

import pytest
import torch
from torch import nn

import ampexplore as ax
from ampexplore import cli

slow = pytest.mark.slow

CUDA = ("--rules", "cuda")
GUARDED = """
import math
model = nn.Linear(8, 8)
opt = torch.optim.SGD(model.parameters(), 1e-2)
start = {{name: tensor.clone() for name, tensor in model.state_dict().items()}}
for step in range(1, 6):
    with torch.autocast("cpu", torch.float16):
        y = model(torch.randn(8, 8) * ({forward} if step == 3 else 1))  # culprit
        loss = (y.float() * ({backward} if step == 3 else 1)).pow(2).mean()  # culprit
    if {test}:
        {guard}
    loss.backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
        opt.step()
    opt.zero_grad()
"""
GUARDS = [
    ("not loss.isfinite()", "sys.exit(1)"),
    ("not math.isfinite(loss.item())", "continue"),
    pytest.param("not float(loss.detach()) < 1e9", "model.load_state_dict(start); break", marks=slow),
    pytest.param("not loss.isfinite()", "raise ValueError('NaN')", marks=slow),
    pytest.param("not loss.isfinite()", "loss = loss.nan_to_num(0, 0, 0)", marks=slow),
    pytest.param("not loss.isfinite()", "loss = y.nan_to_num(0, 0, 0).mul(0).sum()", marks=slow),
    ("not math.isfinite(loss.item())", "loss = model.bias.sum() * 0"),
    pytest.param("not math.isfinite(loss.item())", "loss = torch.zeros((), requires_grad=True)", marks=slow),
]


@pytest.mark.parametrize(("test", "guard"), GUARDS)
def test_a_loss_that_the_loop_guards_against(script, test, guard):
    said = script.write(GUARDED.format(forward=1e6, backward=1, test=test, guard=guard)).run("--watch")
    assert (said.status, said.step, said.alarms[0]["check"]) == (1, 3, "overflow") and "y = model" in said.blames


def test_an_output_that_the_loop_tests_before_it_has_a_loss(script):
    source = """
    model = nn.Linear(8, 8).half()
    opt = torch.optim.SGD(model.parameters(), 1e-2)
    for step in range(1, 5):
        y = model(torch.ones(8, 8).half()) * (1e3 if step == 3 else 1) * 1e3  # culprit
        if y.isinf().any():
            continue
        y.float().mean().mul(1e-3).backward()
        opt.step()
    """
    said = script.write(source).run("--watch")
    assert (said.status, said.step) == (1, 3) and "# culprit" in said.blames


@pytest.mark.parametrize("words", [("--watch",), ("--step", 3)], ids=str)
def test_an_update_that_the_loop_skips_is_a_step(script, words):
    script.write(GUARDED.format(forward=1, backward=1e4, test="False", guard="pass"))
    said = script.run(*words)
    assert (said.status, said.step) == (1, 3) and "# culprit" in said.blames
    assert script.run("--step", 4).status == 0


def test_a_logged_number_is_no_loss(script):
    source = """
    model = nn.Linear(8, 8)
    opt = torch.optim.SGD(model.parameters(), 1e-6)
    for step in range(3):
        errors = model(torch.randn(8, 8) * 30).pow(2)
        loss = errors.mean()
        print(loss.exp().item(), errors[errors < 0].mean().item())
        loss.backward()
        opt.step()
        print(loss.exp().item())
    """
    said = script.write(source).run("--watch")
    assert "inf nan" in said.log and said.status == 0


NORMED = """
class Net(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        return h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-6)  # culprit
model, x = Net(8, 8), torch.randn(8, 8) * 2500
opt = torch.optim.SGD(model.parameters(), 1e-2)
for _ in range(2):
    with torch.set_grad_enabled(TRAINS), torch.autocast("cpu", torch.float16):
        y = model(x)
    assert not y.any()
    if TRAINS:
        y.float().square().mean().backward()
        opt.step()
"""


@pytest.mark.parametrize("trains", [pytest.param(True, marks=slow), False])
def test_an_overflow_that_rsqrt_hides(script, trains):
    said = script.write(f"TRAINS = {trains}", NORMED).run("--watch", *["--inference"] * (not trains))
    assert (said.status, said.step) == (1, 1) and "# culprit" in said.blames


HALF_WEIGHTS = """
model = nn.Linear(8, 1).cuda().half()
opt, scaler = torch.optim.AdamW(model.parameters(), 1e-4), torch.amp.GradScaler("cuda")
for step in range(1, 5):
    loss = model(torch.randn(4, 8).cuda().half()).float().square().mean()
"""


def test_the_update_that_spoils_the_weights_is_blamed(script):
    update = "    (loss * 1e-3).backward()\n    opt.step()  # culprit\n    opt.zero_grad()\n"
    said = script.write(HALF_WEIGHTS + update).run("--watch", *CUDA)
    assert (said.status, said.step, said.alarms[0]["check"]) == (1, 1, "eps-lost") and "# culprit" in said.blames


def test_a_guard_blames_that_update_too():
    model = nn.Linear(8, 1).half()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    guard = ax.watch(lambda x: model(x).float().square().mean() * 1e-3, optimizer=optimizer)
    guard(torch.randn(4, 8).half()).backward()
    with pytest.warns(RuntimeWarning, match="the update makes a weight inf or NaN at step 0"):
        optimizer.step()
    assert guard.capture.findings[0].check == "eps-lost" and not model.weight.isfinite().all()


def test_an_exception_of_the_update_is_reported(script):
    update = "    scaler.scale(loss).backward()\n    scaler.unscale_(opt)\n    scaler.step(opt)\n"
    said = script.write(HALF_WEIGHTS + update).run("--watch", *CUDA)
    assert (said.status, [alarm["check"] for alarm in said.alarms]) == (1, ["scaler-half-parameters"])


AVERAGED = """
model = nn.Linear(64, 64)
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
average = model.weight.detach().to(DTYPE, copy=True)
for _ in range(5):
    model(torch.randn(4, 64)).square().mean().backward()
    opt.step()
    opt.zero_grad()
    with torch.no_grad():
        average.mul_(0.999).add_(model.weight, alpha=0.001)  # culprit
"""


@pytest.mark.parametrize("words", [("--watch",), ("--diagnose", "--step", 2)], ids=str)
def test_an_average_that_follows_the_optimizer_is_a_part_of_the_step(script, words):
    said = script.write("DTYPE = torch.bfloat16", AVERAGED).run(*words)
    assert said.status == 1 and "# culprit" in said.blames
    assert script.write("DTYPE = torch.float32", AVERAGED).run(*words).status == 0


ROTARY = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("rates", 1e4 ** -torch.linspace(0.05, 1, 8))
        self.register_buffer("cos", {table})  # table
    def forward(self, x):
        return super().forward(x.to(self.bias.dtype)) * {factor}
model = Net()
{change}  # change
model(torch.randn(2048, 8)).float().square().mean().backward()
"""
EXACT = "torch.outer(torch.arange(2048.0), self.rates).cos()"
TABLES = {
    "built": ("torch.outer(torch.arange(2048).bfloat16(), self.rates.bfloat16()).cos()", "self.cos", "", "# table"),
    "converted": (EXACT, EXACT.replace("self.rates", "self.rates.float()"), "model.to(torch.bfloat16)", "# change"),
    "loaded": (
        EXACT,
        EXACT,
        "model.load_state_dict({name: tensor.bfloat16() for name, tensor in model.state_dict().items()})",
        "# change",
    ),
    "only stored in half precision": (EXACT, "self.cos", "model.to(torch.bfloat16)", ""),
}


@pytest.mark.parametrize("how", TABLES)
def test_a_table_that_was_spoilt_before_the_first_step_gets_that_line(script, how):
    table, factor, change, mark = TABLES[how]
    said = script.write(ROTARY.format(table=table, factor=factor, change=change)).run()
    assert said.status == bool(mark) and mark in said.blames
    if how == "built":
        rates = 1e4 ** -torch.linspace(0.05, 1, 8)
        exact, built = (
            torch.outer(torch.arange(2048).to(d), rates.to(d)).cos() for d in (torch.float32, torch.bfloat16)
        )
        assert f"is {(built - exact).norm() / exact.norm():.0%} away" in said.alarms[0]["message"]
        assert "# table" in script.run("--watch").blames


SCALED_BY_HAND = """
class Net(nn.Linear):
    def forward(self, x):
        y = super().forward(x).float()
        return y.square().mean() + (y - y.detach() * IS_FAULTY(step)).abs().sqrt().mean()  # culprit
model, scale = Net(8, 8), 2.0**20
opt = torch.optim.SGD(model.parameters(), 1e-2)
for weight in model.parameters() if TAKES_GRADIENTS else ():
    def take(weight):
        weight.main_grad, weight.grad = weight.grad, None
    weight.register_post_accumulate_grad_hook(take)
for step in range(1, STEPS + 1):
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.randn(8, 8))
    (loss * scale).backward()
    for weight in model.parameters():
        weight.grad = getattr(weight, "main_grad", weight.grad) / scale
    if all(weight.grad.isfinite().all() for weight in model.parameters()):
        opt.step()
    else:
        print("skipped", step)
        scale /= FALL
    opt.zero_grad()
"""


def scaled_by_hand(script, faulty="False", takes_gradients=False, steps=14, fall=2):
    head = f"IS_FAULTY, TAKES_GRADIENTS, STEPS, FALL = (lambda step: {faulty}), {takes_gradients}, {steps}, {fall}"
    return script.write(head, SCALED_BY_HAND).run("--watch")


@pytest.mark.parametrize("takes_gradients", [False, True])
def test_a_search_for_a_scale_is_excused_and_listed(script, takes_gradients):
    said = scaled_by_hand(script, takes_gradients=takes_gradients)
    skipped = [line.split()[1] for line in said.log.splitlines() if line.startswith("skipped")]
    assert said.status == 0 and len(skipped) > 2 and f"({', '.join(skipped)})" in said.text


def test_a_nan_that_no_scale_cures_is_a_fault_even_once(script):
    said = scaled_by_hand(script, "step == 12")
    assert (said.status, said.step) == (1, 12) and "# culprit" in said.blames


def test_a_step_that_cannot_run_again_gets_its_line_from_a_later_one(script):
    said = scaled_by_hand(script, "True", takes_gradients=True)
    assert (said.status, said.step) == (1, 1) and "# culprit" in said.blames and "a recording from step 3" in said.text


def test_a_watch_that_ends_amid_overflows_is_incomplete(script):
    said = scaled_by_hand(script, takes_gradients=True, steps=2)
    assert (said.status, said.complete) == (2, False) and said.text.startswith("Incomplete")


def test_a_scale_that_never_falls_is_a_fault(script, watched):
    said = scaled_by_hand(script, fall=1)
    assert said.status == 1 and watched.monitor.overflows.is_stuck() and f"{2**20:,}" in said.text


def test_an_overflow_under_a_scale_is_a_fault_if_the_update_is_taken(script):
    source = """
    model = nn.Linear(8, 8)
    opt = torch.optim.SGD(model.parameters(), 1e-9)
    for step in range(3):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(8, 8)).float().square().mean()
        (loss * 2**22).backward()
        opt.step()
    """
    said = script.write(source).run("--watch")
    assert (said.status, said.step, said.alarms[0]["check"]) == (1, 1, "overflow")


ADAPTER = """
class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapter, self.on = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8), True
    def forward(self, x):
        return self.base(x) + self.adapter(x) if self.on else self.base(x)
model = Policy().cuda()
opt, x = torch.optim.AdamW(model.adapter.parameters()), torch.randn(4, 8).cuda()
with torch.autocast("cuda", torch.bfloat16):
    policy = model(x)
    model.on = False
    with torch.no_grad():
        reference = model(x)
    model.on = True
    loss = -nn.functional.logsigmoid((policy - reference).sum(-1)).mean()
loss.backward()
opt.step()
"""
GRADIENT_CACHE = """
model, x = nn.Linear(8, 8).cuda(), torch.randn(4, 8).cuda()
opt, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cuda", init_scale=1024.0)
def embed():
    with torch.autocast("cuda", torch.float16):
        return model(x).float()
with {region}torch.no_grad():
    cached = embed()
cached.requires_grad_()
inner = nn.functional.cross_entropy(cached @ cached.flip(0).T, torch.arange(4).cuda())
inner.backward()
loss = inner.detach().requires_grad_()
def second_pass(scale):
    with torch.enable_grad():
        ((embed() * cached.grad).sum() * scale).backward()
loss.register_hook(second_pass)
scaler.scale(loss).backward()
scaler.step(opt)
scaler.update()
"""
HEALTHY = {
    "an adapter that is switched off": ADAPTER,
    "a gradient cache": GRADIENT_CACHE.format(region='torch.autocast("cuda", torch.float16), '),
    "a gradient cache with no region": GRADIENT_CACHE.format(region=""),
}


@pytest.mark.parametrize("loop", HEALTHY)
@pytest.mark.parametrize("how", ["--diagnose", "--watch"])
def test_a_healthy_loop_gets_a_whole_and_clean_verdict(script, loop, how):
    said = script.write(HEALTHY[loop]).run(how, *CUDA)
    assert (said.status, said.alarms, said.complete) == (0, [], True)


@slow
def test_the_command_names_its_own_flags(script, capfd):
    script.write(GUARDED.format(forward=1e6, backward=1, test="False", guard="pass"))
    for words in ([], ["--diagnose"], ["--step", "3", "--diagnose"]):
        cli.main(["run", "train.py", *words])
        text = "".join(capfd.readouterr())
        assert "--rules cuda imitates" in text and not re.search(r"(diagnose|repair|table)\(\)|rules=|replay=", text)
