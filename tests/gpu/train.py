"""An ordinary Trainer script: train.py DEVICE fp16|bf16."""

import sys

import torch
import transformers as tf

device, precision = sys.argv[1:]
torch.manual_seed(0)
config = tf.LlamaConfig(num_hidden_layers=1, hidden_size=64, intermediate_size=64, num_attention_heads=2, vocab_size=64)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (32, 16))]
arguments = tf.TrainingArguments(
    output_dir="trainer-output",
    use_cpu=device == "cpu",
    max_steps=3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    **{precision: True},
)
tf.Trainer(model=tf.LlamaForCausalLM(config), args=arguments, train_dataset=rows).train()
