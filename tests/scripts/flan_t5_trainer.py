"""An ordinary Trainer script that fine-tunes a T5 model in float16 on a GPU."""

import sys

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1])
pairs = [
    ("The house is wonderful.", "Das Haus ist wunderbar."),
    ("I like to read.", "Ich lese gern."),
    ("The train leaves at noon.", "Der Zug fährt mittags ab."),
    ("We are cooking soup.", "Wir kochen Suppe."),
    ("Where is the station?", "Wo ist der Bahnhof?"),
    ("It is raining today.", "Heute regnet es."),
    ("My sister has a dog.", "Meine Schwester hat einen Hund."),
    ("The water is cold.", "Das Wasser ist kalt."),
]
rows = [tokenizer(f"translate English to German: {english}", text_target=german) for english, german in pairs]
arguments = TrainingArguments("trainer-output", fp16=True, max_steps=2, save_strategy="no", report_to="none")
Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer, model), train_dataset=rows).train()
