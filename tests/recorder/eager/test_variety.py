"""Many kinds of model and tensor. Each is captured as plain torch runs it, or the capture says what it did not see."""

import pytest
import torch
import transformers as tf
from helpers import PlainLog, all_same_bits, dtypes_in, one, rows
from models import build
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import ampexplore as ax

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = SIZES | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
PAIR = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
PAIR |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "vocab_size": 64, "decoder_start_token_id": 1}
PAIR |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PATCHES = SIZES | {"image_size": 16, "patch_size": 8}
WAVES = TEXT | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (4, 2), "mask_time_prob": 0.0}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}
ARCHITECTURES = {
    "BertForMaskedLM": TEXT,
    "RobertaForMaskedLM": TEXT,
    "DebertaV2ForMaskedLM": TEXT,
    "AlbertForMaskedLM": TEXT | {"embedding_size": 8},
    "GPTNeoXForCausalLM": TEXT,
    "OPTForCausalLM": TEXT | {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "BloomForCausalLM": {"hidden_size": 16, "n_layer": 1, "n_head": 2, "vocab_size": 64},
    "FalconForCausalLM": TEXT,
    "MistralForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER,
    "MambaForCausalLM": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "vocab_size": 64},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 4},
    "Qwen3MoeForCausalLM": DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "BartForConditionalGeneration": PAIR,
    "WhisperForConditionalGeneration": PAIR | {"num_mel_bins": 8, "max_source_positions": 8},
    "Wav2Vec2ForSequenceClassification": WAVES,
    "HubertForSequenceClassification": WAVES,
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "ConvNextForImageClassification": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "SwinForImageClassification": {"image_size": 16, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2},
    "Dinov2ForImageClassification": PATCHES,
    "BeitForImageClassification": PATCHES,
}


def architecture(name):
    kind = getattr(tf, name)
    model, ids = kind(kind.config_class(**ARCHITECTURES[name])), torch.randint(3, 60, (2, 8))
    shapes = {"pixel_values": (2, 3, 16, 16), "input_values": (2, 128), "input_features": (2, 8, 16)}
    given = torch.randn(shapes[model.main_input_name]) if model.main_input_name in shapes else ids
    return model, {model.main_input_name: given, "labels": torch.tensor([0, 1]) if "Classif" in name else ids}


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(name, tmp_path):
    model, batch = architecture(name)
    run = ax.capture(model, (), batch, dtype="bf16")
    imitated = ax.capture(model, (), batch, dtype="bf16", rules="cuda")
    assert run.exception is imitated.exception is None
    assert [f.message for each in (run, imitated) for f in each.diagnose() if f.severity != "note"] == []
    run.to_html(tmp_path / "report.html")
    assert all(run.table(stage).attrs["status"] == "ok" for stage in ("dynamo", "aot_forward", "aot_backward"))

    returned = {}
    for path, module in model.named_modules():
        if isinstance(module, (nn.Linear, nn.LayerNorm, nn.Conv1d, nn.Conv2d, nn.Embedding)):
            module.register_forward_hook(lambda _, __, out, path=path: returned.update({path: dtypes_in(out)[0]}))
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(**batch)
    assert all_same_bits([run.output.loss, run.output.logits], [expected.loss, expected.logits])
    forward = rows(run.table(), phase="forward")
    assert returned.items() <= {row.module: row.out_dtypes[0] for row in forward if row.out_dtypes}.items()


def second_derivative(x, w):
    (slope,) = torch.autograd.grad((x @ w).tanh().float().sum(), x, create_graph=True)
    return slope.square().sum()


KINDS = {
    "checkpoint": lambda x, w: checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=False),
    "reentrant_checkpoint": lambda x, w: checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=True),
    "sparse": lambda x, w: torch.sparse.sum((x @ w).float().to_sparse() * 2),
    "complex": lambda x, w: torch.fft.irfft(torch.fft.rfft(x @ w).conj() * 1j),
    "vmap": lambda x, w: torch.vmap(lambda row: (row @ w).softmax(-1))(x),
    "double_backward": second_derivative,
    "float8": lambda x, w: x.to(torch.float8_e4m3fn).to(torch.bfloat16) @ w,
    "empty": lambda x, w: (x[:0] @ w).sum(0),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_tensor_or_transform(kind):
    args = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    run = ax.capture(KINDS[kind], args, dtype="bf16")
    with PlainLog() as log:
        with torch.autocast("cpu", torch.bfloat16):
            expected = KINDS[kind](*args)
        expected.backward(torch.ones_like(expected))
    assert run.exception is None
    assert all_same_bits(run.output, expected)
    recorded = {(row.op, row.out_dtypes) for row in run.table().itertuples()}
    assert {op for op in log.ops if "ones_like" not in op[0] and "detach" not in op[0]} <= recorded


def test_a_wrapper_subclass_has_dtypes_and_no_ranges():
    pair, w = TwoTensor(torch.ones(2, 2), torch.zeros(2, 2)), torch.ones(2, 2)
    run = ax.capture(torch.mm, (pair, w), dtype="bf16")
    product = one(run.table(), op="aten.mm.default")
    assert (product.out_dtypes, run.output.a.tolist()) == (("bfloat16",), [[2, 2], [2, 2]])
    assert product.max_abs != product.max_abs


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_one_opaque_node():
    q = torch.randn(1, 2, 8, 16)
    run = ax.capture(flex_attention, (q, q, q), dtype="bf16", mode="no_grad")
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        expected = flex_attention(q, q, q)
    assert all_same_bits(run.output, expected)
    node = one(run.table(), op="higher_order.flex_attention")
    assert (node.kind, node.out_dtypes[0]) == ("opaque", *dtypes_in(expected))


def test_generate_with_a_cache():
    model, (ids,), _ = build("llama")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": True, "pad_token_id": 0}
    run = ax.capture(model.eval().generate, (ids,), options, dtype="bf16", mode="no_grad")
    with torch.autocast("cpu", torch.bfloat16):
        assert all_same_bits(run.output, model.generate(ids, **options))
    projections = rows(run.table(), module="model.layers.0.self_attn.k_proj", op="aten.mm.default")
    assert [row.out_shapes[0][0] for row in projections] == [16, 2, 2]
