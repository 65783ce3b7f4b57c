"""An ordinary Hugging Face Trainer script, in bfloat16 and with gradient accumulation."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
config = GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64, n_positions=8, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (32, 8))]
arguments = TrainingArguments(
    output_dir="trainer-output",
    use_cpu=True,
    bf16=True,
    max_steps=3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
Trainer(model=model, args=arguments, train_dataset=rows, eval_dataset=rows[:2]).train()
torch.save(model.state_dict(), "weights.pt")
