"""Small models with random weights. Each builder gives `fn, args, kwargs`."""

import pytest
import torch
import transformers as tf
from torch import nn


def _ids():
    return torch.randint(1, 60, (2, 8))


def gpt2(layers=2):
    config = tf.GPT2Config(
        n_layer=layers, n_embd=16, n_head=2, vocab_size=64, n_positions=16, bos_token_id=0, eos_token_id=0
    )
    ids = _ids()
    return tf.GPT2LMHeadModel(config), (ids,), {"labels": ids}


def llama():
    config = tf.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=16,
        intermediate_size=32,
        num_attention_heads=2,
        num_key_value_heads=1,
        vocab_size=64,
    )
    ids = _ids()
    return tf.LlamaForCausalLM(config), (ids,), {"labels": ids}


def t5():
    config = tf.T5Config(
        num_layers=1, d_model=16, d_kv=8, d_ff=32, num_heads=2, vocab_size=64, decoder_start_token_id=0
    )
    return tf.T5ForConditionalGeneration(config), (_ids(),), {"labels": _ids()}


def vit():
    config = tf.ViTConfig(
        num_hidden_layers=2,
        hidden_size=16,
        intermediate_size=32,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
    )
    return tf.ViTForImageClassification(config), (torch.randn(2, 3, 8, 8),), {"labels": torch.tensor([0, 1])}


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.2)
        )
        self.head = nn.Linear(36, 3)

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.head(self.features(images).flatten(1)), labels)


def conv_net():
    return ConvNet(), (torch.randn(2, 3, 8, 8), torch.tensor([0, 2])), {}


MODELS = {"gpt2": gpt2, "llama": llama, "t5": t5, "vit": vit, "conv_net": conv_net}


def slow_but(*quick):
    """The models' names as parameters of a test that CI runs on only some."""
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in MODELS]


def build(name):
    torch.manual_seed(0)
    return MODELS[name]()
