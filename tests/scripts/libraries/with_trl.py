"""TRL's SFT or DPO, as the second argument says, with LoRA."""

import sys

import common
import datasets
import peft
import torch
import trl
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(common.WORDS), pad_token_id=0, eos_token_id=1, **sizes))
mlp, spice = model.model.layers[0].mlp, common.Spice()
mlp.act_fn = torch.nn.Sequential(mlp.act_fn, spice)
shared = {
    "processing_class": common.tokenizer(),
    "peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False),
    "callbacks": [common.spicing(spice)],
}
options = common.trainer_options(bf16=False, learning_rate=1e-3, gradient_accumulation_steps=2)
if sys.argv[2] == "sft":
    rows = datasets.Dataset.from_dict({"text": common.sentences(24)})
    trainer = trl.SFTTrainer(model, args=trl.SFTConfig(**options), train_dataset=rows, **shared)
else:
    rows = datasets.Dataset.from_dict({column: common.sentences(24) for column in ("prompt", "chosen", "rejected")})
    trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**options), train_dataset=rows, **shared)
trainer.train()
common.save(model.parameters())
