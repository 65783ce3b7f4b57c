"""Real models: the healthy ones draw no alarm, and flan-t5's overflow is found where it is."""

import sysconfig
from pathlib import Path

import families
import pytest
import torch
import transformers
from programs import alarms
from steps import full_step

import ampexplore as ax

pytestmark = pytest.mark.slow

TEXT = "translate English to German: The house is wonderful, and the garden behind it is full of old apple trees."
HEALTHY = {
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
}


def model_and_batch(name, kind):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    if "Image" in kind:
        smooth = torch.nn.functional.interpolate(torch.randn(1, 3, 14, 14), size=224, mode="bicubic")
        return model, {"pixel_values": smooth + 0.1 * torch.randn(1, 3, 224, 224), "labels": torch.tensor([7])}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if "Seq2Seq" in kind:
        return model, dict(tokenizer(TEXT, text_target="Das Haus ist wunderbar.", return_tensors="pt"))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer([TEXT, "A short one."], padding=True, return_tensors="pt")
    return model, {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


@pytest.mark.parametrize("rules", ["cuda", "cpu"])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_draws_no_alarm(pretrained, name, rules):
    model, batch = model_and_batch(pretrained(name), HEALTHY[name])
    run = ax.capture(model, (), batch, dtype="bfloat16", rules=rules)
    assert run.exception is None
    assert alarms(run.findings) == []
    found = run.diagnose()
    print(run._captured.recording.diagnosis.mixed)
    assert run._captured.recording.diagnosis.mixed.grad_error > 0
    assert alarms(found) == []


LONG_TEXTS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "distilbert/distilbert-base-uncased": "AutoModelForMaskedLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    **{name: kind for name, kind in HEALTHY.items() if "Image" not in kind},
}


def long_batch(name):
    """512 tokens of Python's own licence."""
    text = " ".join(Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(encoding="utf-8").split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, truncation=True, max_length=512, return_tensors="pt").input_ids
    assert ids.shape == (1, 512)
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LONG_TEXTS)
def test_a_healthy_model_draws_no_alarm_at_512_tokens(pretrained, name, weights):
    model = getattr(transformers, LONG_TEXTS[name]).from_pretrained(pretrained(name), dtype=weights)
    families.assert_no_alarm(families.capture(model, long_batch(name), torch.bfloat16, "cuda"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_training_step_draws_no_alarm(pretrained, name, dtype):
    model, batch = model_and_batch(pretrained(name), HEALTHY[name])
    run = ax.capture(full_step(model, lambda: model(**batch).loss, dtype), rules="cuda", autocast=False)
    found = run.diagnose()
    print(run._captured.recording.scaler_steps, found)
    assert run.exception is None and alarms(found) == []


@pytest.mark.parametrize("rules", ["cuda", "cpu"])
def test_flan_t5_overflows_in_block_6_and_would_in_block_7(pretrained, rules):
    model, batch = model_and_batch(pretrained("google/flan-t5-small"), "AutoModelForSeq2SeqLM")
    wo = "encoder.block.{}.layer.1.DenseReluDense.wo"
    peaks = {}
    for block in range(8):
        with model.get_submodule(wo.format(block)).register_forward_hook(
            lambda _, __, y, block=block: peaks.update({block: y.abs().max().item()})
        ):
            model.encoder(batch["input_ids"])
    assert [block for block, peak in peaks.items() if peak > 65504] == [6, 7]

    run = ax.capture(model, (), batch, dtype="float16", rules=rules, mode="no_grad" if rules == "cpu" else "train")
    assert (run.findings[0].check, run.findings[0].module) == ("overflow", wo.format(6))
    found = run.diagnose()
    print(found)
    (first,) = alarms(found)
    assert (first.check, first.severity, first.module) == ("overflow", "error", wo.format(6))
    assert f"{wo.format(7)} ({peaks[7]:,.0f})" in first.message
    assert first.file.endswith("modeling_t5.py")
    assert "finite" in first.confirmed
