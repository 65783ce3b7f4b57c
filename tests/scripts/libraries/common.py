"""What the scripts of this folder share. Each takes `healthy` or `faulty`, and leaves its final weights in a file."""

import os
import sys

import torch
from torch import nn

BAD_STEP = 3
WORDS = "<pad> <eos> <unk> a b c d e f g h".split()


class Spice(nn.Module):
    """Passes its input on. In a faulty run it overflows once `is_on`."""

    is_on = False

    def forward(self, h):
        if self.is_on:
            return h * (h.abs() * 1e4 + 100).exp()  # culprit
        return h * 1


def is_bad(step):
    return sys.argv[1] == "faulty" and step >= BAD_STEP


def spicing(spice):
    """A callback for a `Trainer`."""
    from transformers import TrainerCallback

    class Spicing(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            spice.is_on = is_bad(state.global_step + 1)

    return Spicing()


def trainer_options(**more):
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 2}
    return {"output_dir": "out", "max_steps": 5, "per_device_train_batch_size": 2, "fp16": True} | quiet | more


def tokenizer():
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def sentences(count):
    return [" ".join(WORDS[n] for n in torch.randint(3, len(WORDS), (5,))) + " " for _ in range(count)]


def save(weights):
    local = [getattr(weight, "ds_tensor", getattr(weight, "_local_tensor", weight)) for weight in weights]
    torch.save([weight.detach().clone() for weight in local], f"weights{os.environ.get('LOCAL_RANK', 0)}.pt")
