"""Healthy architectures of many families, with random weights, and large enough for their errors to be typical."""

import pytest
import torch
import transformers as tf
from torch.utils._pytree import tree_leaves

import ampexplore as ax

TOKENS = {"vocab_size": 200, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 128}
TEXT = SIZES | TOKENS
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = DECODER | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
STATES = TOKENS | {"hidden_size": 64, "num_hidden_layers": 3, "state_size": 8}
PAIR = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
PAIR |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
WAVES = TEXT | {"conv_dim": (32, 32), "conv_stride": (4, 2), "conv_kernel": (4, 2), "mask_time_prob": 0.0}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}
BACKBONE = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "out_features": ["stage2"]}

TRANSFORMERS = {
    "LlamaForCausalLM": DECODER,
    "GPT2LMHeadModel": TOKENS | {"n_embd": 64, "n_layer": 3, "n_head": 4},
    "BertForMaskedLM": TEXT,
    "GPTNeoXForCausalLM": TEXT,
    "Gemma2ForCausalLM": DECODER,
    "PhiForCausalLM": TEXT,
    "ViTForImageClassification": SIZES | {"image_size": 32, "patch_size": 8},
    "T5ForConditionalGeneration": {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    | {"vocab_size": 200, "decoder_start_token_id": 0},
    # Mixtures of experts.
    "MixtralForCausalLM": DECODER | {"num_local_experts": 8},
    "Qwen2MoeForCausalLM": EXPERTS | {"shared_expert_intermediate_size": 64},
    "OlmoeForCausalLM": TEXT | {"num_experts": 8, "num_experts_per_tok": 2},
    "DeepseekV3ForCausalLM": TEXT | LATENT | ROUTED | {"num_key_value_heads": 4, "moe_intermediate_size": 32},
    # State-space and recurrent models.
    "MambaForCausalLM": STATES,
    "Mamba2ForCausalLM": STATES | {"num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 16},
    "FalconMambaForCausalLM": STATES,
    "RwkvForCausalLM": TOKENS | {"hidden_size": 64, "num_hidden_layers": 2},
    # Speech.
    "WhisperForConditionalGeneration": PAIR
    | TOKENS
    | {"num_mel_bins": 16, "max_source_positions": 24, "decoder_start_token_id": 1},
    "Wav2Vec2ForCTC": WAVES,
    "WavLMForSequenceClassification": WAVES,
    # Detection and segmentation.
    "YolosForObjectDetection": SIZES | {"image_size": [32, 32], "patch_size": 8, "num_detection_tokens": 10},
    "DetrForObjectDetection": PAIR | {"num_queries": 10, "backbone_config": tf.ResNetConfig(**BACKBONE)},
    "SegformerForSemanticSegmentation": {"hidden_sizes": [16, 32], "depths": [1, 1], "num_encoder_blocks": 2}
    | {"sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [2, 2], "num_attention_heads": [1, 2]}
    | {"mlp_ratios": [2, 2], "decoder_hidden_size": 32},
}
BLOCKS = {"block_out_channels": (16, 32), "norm_num_groups": 4, "layers_per_block": 1}
DIFFUSERS = {
    "UNet2DModel": BLOCKS
    | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
    "DiTTransformer2DModel": {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 3}
    | {"in_channels": 3, "sample_size": 16, "num_embeds_ada_norm": 10},
    "AutoencoderKL": BLOCKS
    | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
}
FAMILIES = [*TRANSFORMERS, *DIFFUSERS]


def build(name, dtype=torch.float32):
    """A model with weights in `dtype`, and a batch for it as keyword arguments."""
    model, batch = _diffusion_model(name) if name in DIFFUSERS else _transformer(name)
    for weight in model.parameters():
        if not weight.any():  # No trained model has tokens or biases of zero, whose norms have no finite gradient.
            torch.nn.init.normal_(weight, std=0.02)
    return model.to(dtype), {key: part.to(dtype) if part.is_floating_point() else part for key, part in batch.items()}


def loss_of(output):
    """The model's own loss if it has one, and else the distance of its first output from a fixed pattern."""
    if getattr(output, "loss", None) is not None:
        return output.loss
    first = tree_leaves(output)[0].float()
    return (first - torch.arange(first.numel()).view(first.shape).cos()).square().mean()


def capture(model, batch, dtype, rules):
    """With float32 weights under autocast. In float16, at the loss scale on which a GradScaler would settle."""
    autocast, scale = next(model.parameters()).dtype is torch.float32, 2.0**16 if dtype is torch.float16 else 1.0
    while True:
        run = ax.capture(model, (), batch, dtype=dtype, autocast=autocast, rules=rules, loss=loss_of, loss_scale=scale)
        if scale == 1 or not run.table().query("phase == 'backward'").nonfinite.any():
            return run
        scale /= 4


def assert_no_alarm(run):
    """It prints the result that is nearest to an alarm, which gives the margin in docs/reference/judge.md."""
    found = run.diagnose()
    worst = max(run._captured.recording.diagnosis.mixed.deviations, key=lambda result: result.excess)
    print(f"margin: {worst.kind} {worst.name} has {worst.excess:.2f} of its allowance, {worst.allowed:.3g}")
    assert run.exception is None and found.complete, found
    assert [finding for finding in found if finding.severity != "note"] == [], found


def _transformer(name):
    kind = getattr(tf, name)
    model, ids = kind(kind.config_class(**TRANSFORMERS[name])), torch.randint(3, 200, (2, 32))
    shapes = {"pixel_values": (4, 3, 32, 32), "input_values": (2, 800), "input_features": (2, 16, 48)}
    batch = {
        model.main_input_name: torch.randn(shapes[model.main_input_name]) if model.main_input_name in shapes else ids
    }
    if "Classification" in name:
        batch["labels"] = torch.randint(2, (len(batch[model.main_input_name]),))
    elif model.main_input_name != "pixel_values":
        batch["labels"] = ids
    return model, batch


def _diffusion_model(name):
    model = getattr(pytest.importorskip("diffusers"), name)(**DIFFUSERS[name])
    images, steps = torch.randn(2, 3, 16, 16), torch.tensor([37, 861])
    if name == "AutoencoderKL":
        return model, {"sample": images}
    if name == "UNet2DModel":
        return model, {"sample": images, "timestep": steps}
    return model, {"hidden_states": images, "timestep": steps, "class_labels": torch.tensor([1, 4])}
