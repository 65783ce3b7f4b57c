"""An ordinary Lightning script, in mixed bfloat16."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))

    def training_step(self, batch, index):
        x, labels = batch
        loss = F.cross_entropy(self.net(x), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("score", self.net(batch[0]).mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
model = Model()
loader = DataLoader(TensorDataset(torch.randn(12, 8), torch.randint(3, (12,))), batch_size=4)
trainer = lightning.Trainer(
    accelerator="cpu",
    precision="bf16-mixed",
    max_epochs=1,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, loader, loader)
torch.save(model.state_dict(), "weights.pt")
