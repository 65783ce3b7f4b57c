"""Training and serving scripts of several kinds, around one model whose scores overflow float16 from some batch on."""

import sys
import time
from datetime import timedelta

import torch
import torch.nn.functional as F
from torch import nn

KIND, BAD_STEP = sys.argv[1], 3


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(16, 16)

    def forward(self, x):
        q = self.proj(x)
        scores = q @ q.mT / 4  # culprit
        return F.layer_norm(scores.softmax(-1) @ x, (16,))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer, self.drop, self.head = Mixer(), nn.Dropout(0.1), nn.Linear(16, 4)

    def forward(self, x, labels=None):
        mixed = torch.utils.checkpoint.checkpoint(self.mixer, x, use_reentrant=False)
        logits = self.head(self.drop(mixed)).mean(1)
        return {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}


def sample(is_large):
    return {"x": torch.randn(6, 16) * (200 if is_large else 1), "labels": torch.randint(4, ())}


def batch(is_large):
    return torch.utils.data.default_collate([sample(is_large) for _ in range(4)])


def loop(model, is_at_fault=True):
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", init_scale=8.0)
    for step in range(1, 6):
        for _ in range(2):
            data = batch(is_at_fault and step == BAD_STEP)
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(data["x"])["logits"], data["labels"]) / 2
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print("loss", loss.item())


def job():
    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=200))
    model, rank = Net(), torch.distributed.get_rank()
    if KIND == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        fully_shard(model.mixer, mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(1, 6):
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch(rank == 1 and step == BAD_STEP))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item()}\n", end="", flush=True)
    time.sleep(0.5)  # A Gloo thread that still holds a tensor when Python exits aborts the process: pytorch#190489.
    torch.distributed.destroy_process_group()


def trainer():
    import peft
    from transformers import Trainer, TrainingArguments

    model = peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["proj", "head"]), Net())
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 5, "logging_steps": 1}
    arguments = TrainingArguments("out", fp16=True, save_strategy="no", report_to="none", disable_tqdm=True, **options)

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (sample(row // 4 + 1 == BAD_STEP) for row in range(20))

    class Printing(Trainer):
        def training_step(self, *args):
            print("loss", (loss := super().training_step(*args)).item())
            return loss

    Printing(model, arguments, train_dataset=Rows()).train()


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, data):
            print("loss", (loss := self.net(**data)["loss"]).item())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    batches = [batch(step == BAD_STEP) for step in range(1, 6)]
    lightning.Trainer(precision="16-mixed", max_epochs=1, **quiet).fit(Task(), iter(batches))


def generate():
    from transformers import LlamaConfig, LlamaForCausalLM

    class Spice(nn.Module):
        def forward(self, x):
            energy = (x * 1e4).square().mean(-1, keepdim=True)  # culprit
            return x * energy / energy.mean()

    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = LlamaForCausalLM(config).eval().half()
    model.model.norm = Spice()
    model.model.embed_tokens.weight.data[9] *= 50
    model.model.embed_tokens.weight.data[:9] /= 100
    for step in range(1, 5):
        prompt = torch.tensor([[3, 4, 9 if step == BAD_STEP else 5]])
        out = model.generate(prompt, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
        print("loss", out.logits[0].sum().item())


torch.manual_seed(0)
{
    "loop": lambda: loop(Net()),
    "ddp": job,
    "fsdp": job,
    "trainer": trainer,
    "lightning": lightning,
    "generate": generate,
}[KIND]()
