"""A cached loss, whose first backward reaches no weight, under a GradScaler."""

import common
import datasets
import torch
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from transformers import BertConfig, BertModel

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
BertModel(BertConfig(vocab_size=len(common.WORDS), **sizes)).save_pretrained("bert")
common.tokenizer().save_pretrained("bert")
model, spice = SentenceTransformer("bert", local_files_only=True), common.Spice()
inner = model[0].auto_model.encoder.layer[0].intermediate
inner.intermediate_act_fn = torch.nn.Sequential(torch.nn.GELU(), spice)
SentenceTransformerTrainer(
    model,
    SentenceTransformerTrainingArguments(**common.trainer_options(per_device_train_batch_size=4)),
    datasets.Dataset.from_dict({column: common.sentences(24) for column in ("anchor", "positive")}),
    loss=CachedMultipleNegativesRankingLoss(model, mini_batch_size=2),
    callbacks=[common.spicing(spice)],
).train()
common.save(model.parameters())
