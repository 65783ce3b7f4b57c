"""A diffusion loop with an average of its weights, which a faulty run keeps in bfloat16."""

import sys

import common
import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

torch.manual_seed(0)
blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
model = UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
schedule, optimizer = DDPMScheduler(100), torch.optim.AdamW(model.parameters(), 1e-4)
average = EMAModel(model.parameters(), decay=0.999, min_decay=0.999)
average.to(dtype=torch.bfloat16 if sys.argv[1] == "faulty" else torch.float32)
for _ in range(5):
    images, noise, times = torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8), torch.randint(100, (2,))
    with torch.autocast("cpu", torch.bfloat16):
        guess = model(schedule.add_noise(images, noise, times), times).sample
    torch.nn.functional.mse_loss(guess.float(), noise).backward()
    optimizer.step()
    optimizer.zero_grad()
    average.step(model.parameters())  # culprit
common.save([*model.parameters(), *average.shadow_params])
