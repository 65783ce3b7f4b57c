"""Trainer, accelerate and Lightning under imitated rules."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TESTS, rows
from torch import nn

import ampexplore as ax
from ampexplore import cli

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="about machines with no GPU"),
    pytest.mark.filterwarnings("ignore"),
]
SCRIPTS = TESTS / "scripts"
CUDA_VERSION = torch.version.cuda
WARNING = "THIS MAY NOT BE THE RUN THAT YOU MEANT"
TRAINER = """
import torch, transformers as tf
config = tf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64, bos_token_id=0, eos_token_id=0)
rows = [{{"input_ids": ids, "labels": ids}} for ids in torch.randint(64, (8, 8))]
settings = tf.TrainingArguments("out", {}, max_steps=2, per_device_train_batch_size=2, save_steps=1)
for checkpoint in (None, "out/checkpoint-1"):
    tf.Trainer(tf.GPT2LMHeadModel(config), settings, train_dataset=rows).train(checkpoint)
"""
ACCELERATE = """
import accelerate, torch
accelerator = accelerate.Accelerator({})
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16))
loader = torch.utils.data.DataLoader(torch.randn(8, 8), batch_size=4, pin_memory=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True), loader)
for x in loader:
    accelerator.backward(model(x)[:, 0].mean() / 100)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
accelerator.save_state("out")
accelerator.load_state("out")
accelerator.end_training()
"""
LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16))
    def training_step(self, x, index):
        self.log("loss", loss := self.net(x.to(self.device))[:, 0].mean() / 100)
        return loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), foreach=True)
trainer = lightning.Trainer({}, max_epochs=1, logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 8), batch_size=4, pin_memory=True))
"""


@pytest.fixture(autouse=True)
def with_fresh_libraries(tmp_path, monkeypatch):
    def reset():
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The libraries set variables.
    monkeypatch.setattr("ampexplore.api.outputs.page", lambda *_: "")  # It would take most of the time.
    reset()
    with torch.backends.flags(fp32_precision=torch.backends.fp32_precision):  # Trainer sets it.
        yield
    reset()


def run(source, *words):
    Path("train.py").write_text(source)
    return cli.main(["run", "train.py", "--rules", "cuda", "--save", "run.ampx", *words]), ax.load("run.ampx")


def assert_ran_as_on_a_gpu(capture, dtype):
    for op, wanted in (("aten.addmm.default", dtype), ("aten.native_layer_norm.default", "float32")):
        assert {row.out_dtypes[0] for row in rows(capture.table(), op=op, phase="forward")} == {wanted}
    assert [step.scale for step in capture._captured.recording.scaler_steps] == (
        [2.0**16] if dtype == "float16" else []
    )
    assert WARNING not in str(capture)


@pytest.mark.parametrize(
    ("source", "arguments", "dtype"),
    [
        (TRAINER, "fp16=True", "float16"),
        (TRAINER, "bf16=True, tf32=True", "bfloat16"),
        (ACCELERATE, "mixed_precision='fp16'", "float16"),
        (ACCELERATE, "mixed_precision='bf16'", "bfloat16"),
        (LIGHTNING, "accelerator='auto', precision='16-mixed'", "float16"),
        (LIGHTNING, "accelerator='gpu', precision='bf16-mixed'", "bfloat16"),
    ],
    ids=[f"{name}-{dtype}" for name in ("trainer", "accelerate", "lightning") for dtype in ("fp16", "bf16")],
)
def test_a_framework_chooses_as_on_a_gpu_and_saves_its_checkpoints(source, arguments, dtype):
    status, capture = run(source.format(arguments))
    assert status == 0
    assert_ran_as_on_a_gpu(capture, dtype)


def test_a_framework_that_is_set_up_in_a_recorded_block_forgets_the_gpu_afterwards():
    from transformers import TrainingArguments

    with pytest.raises(ValueError, match="bf16"):
        TrainingArguments("out", bf16=True)
    with ax.record(rules="cuda") as capture:
        TrainingArguments("out", bf16=True)
        exec(ACCELERATE.format("mixed_precision='bf16'"), {})
    assert_ran_as_on_a_gpu(capture, "bfloat16")
    with pytest.raises(ValueError, match="bf16"):
        TrainingArguments("out", bf16=True)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (TRAINER.format("use_cpu=True, bf16=True"), "a library chose the CPU at"),
        (LIGHTNING.format("accelerator='cpu', precision='16-mixed'"), "a library chose the CPU at"),
        (ACCELERATE.format(""), "nothing ran in an autocast region"),
    ],
    ids=["use_cpu", "lightning", "float32"],
)
def test_a_fall_back_is_said_first(source, cause, capsys):
    _, capture = run(source, "--stop", "--json")
    out, err = capsys.readouterr()
    note = capture.notes()[0]
    assert note.startswith(f"{WARNING}: {cause}")
    assert json.loads(out)["fallback"] == note and note in err
    cli.main(["show", "run.ampx"])
    assert capsys.readouterr().out.startswith(WARNING)


@pytest.mark.parametrize("device_map", ["auto", "cuda"])
def test_weights_are_loaded_onto_the_gpu_and_no_kernels_are(device_map, monkeypatch):
    import transformers as tf

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    saved = tf.GPT2Model(tf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64))
    saved.save_pretrained("model")
    with ax.record(rules="cuda"):
        loaded = tf.GPT2Model.from_pretrained("model", device_map=device_map)
    assert torch.equal(loaded.wte.weight, saved.wte.weight)
    assert "USE_HUB_KERNELS" not in os.environ and vars(torch.version)["cuda"] == CUDA_VERSION


def test_a_package_that_could_load_kernels_is_told_the_truth(tmp_path, monkeypatch):
    source = "import functools, torch\nat_import = torch.cuda.is_available()\n"
    source += "@functools.cache\ndef later():\n    return torch.cuda.is_available()\n"
    for name in ("pure_python", "with_kernels"):
        (folder := tmp_path / "site-packages" / name).mkdir(parents=True)
        (folder / "__init__.py").write_text(source)
    (folder / "kernels.so").touch()
    monkeypatch.syspath_prepend(folder.parent)
    with ax.record(rules="cuda"):
        pure, compiled = map(importlib.import_module, ("pure_python", "with_kernels"))
        assert (pure.at_import, pure.later(), compiled.at_import, compiled.later()) == (False, True, False, False)
    assert not pure.later()


def test_nccl_and_a_sharded_scaler_for_cuda_work_on_the_cpu():
    import torch.distributed as dist
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    layer = nn.Linear(4, 1)
    optimizer, bias = torch.optim.SGD(layer.parameters(), lr=0.5), layer.bias.item()
    with ax.record(rules="cuda") as capture:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
        try:
            model = nn.parallel.DistributedDataParallel(layer.cuda(), [0], output_device=0)
            scaler = ShardedGradScaler("cuda", init_scale=32.0)
            with torch.autocast("cuda"):
                loss = model(torch.ones(2, 4)).mean()
            scaler.scale(loss).backward()
            scaled = layer.bias.grad.item()
            scaler.step(optimizer)
            scaler.update()
        finally:
            dist.destroy_process_group()
    assert (scaled, layer.bias.item()) == (32, pytest.approx(bias - 0.5))
    assert "uses Gloo in place of NCCL" in "".join(capture.notes())
    later = ax.capture(lambda x: x.to(torch.cuda.current_device()).exp(), torch.ones(2), rules="cuda")
    assert later.table("dynamo").attrs["status"] == later.table().attrs["status"]


@pytest.mark.slow
def test_accelerate_on_two_ranks():
    Path("train.py").write_text(
        ACCELERATE.format("mixed_precision='fp16'").replace('accelerator.load_state("out")', "")
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words = ["--nproc-per-node=2", "-m", "ampexplore", "run", "train.py", "--rules=cuda"]
    done = subprocess.run([*launch, *words], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert_ran_as_on_a_gpu(other := ax.load("ampexplore.rank1.ampx"), "float16")
    assert "uses Gloo in place of NCCL" in "".join(other.notes())


@pytest.mark.slow
def test_the_overflow_of_flan_t5_is_named_in_an_unchanged_trainer_script(pretrained):
    words = ["run", str(SCRIPTS / "flan_t5_trainer.py"), "--rules", "cuda", "--stop", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "ampexplore", *words, "--", pretrained("google/flan-t5-small")],
        env={**os.environ, "AMPEXPLORE_ACCELERATOR_PATH": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    first = json.loads(done.stdout)["findings"][0]
    assert (first["check"], first["severity"]) == ("overflow", "error")
    # In plain float32, these three reach 100,000 or more. Which is first to do so depends on dropout.
    assert first["module"] in [f"encoder.block.{block}.layer.1.DenseReluDense.wo" for block in (2, 6, 7)]
