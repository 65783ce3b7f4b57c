"""Lightning with DDP on two ranks. In a faulty run, the rank that the second argument gives overflows."""

import sys
import time
from datetime import timedelta

import common
import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# With a third argument, the ranks wait only so many seconds for each other, and each replay takes a tenth of that.
TIMEOUT = float(sys.argv[3]) if sys.argv[3:] else 200


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), common.Spice(), nn.Linear(8, 2))

    def training_step(self, batch, index):
        self.net[1].is_on = common.is_bad(index + 1) and self.global_rank == int(sys.argv[2])
        if sys.argv[3:] and self.net[1].is_on:
            time.sleep(TIMEOUT / 10)
        return self.net(batch[0]).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


torch.manual_seed(0)
quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
strategy, task = DDPStrategy(timeout=timedelta(seconds=TIMEOUT)), Task()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy=strategy, precision="bf16-mixed", max_steps=5, **quiet
)
trainer.fit(task, DataLoader(TensorDataset(torch.randn(64, 8)), 4))
common.save(task.parameters())
