"""A tiny config of each architecture that needs no probe, with its special features switched on."""

import copy

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import SMALL, tiny_config, tiny_model

SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA = SLIDING | {"head_dim": 16, "query_pre_attn_scalar": 4}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
TEXT = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 8},
    "qwen2": SLIDING | {"use_sliding_window": True},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 0.5},
    "gemma3_text": GEMMA,
    "phi3": {"sliding_window": 8},
    "olmo2": {},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "cohere": {"logit_scale": 0.25, "use_qk_norm": True},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "mixtral": ROUTER_LOSS | {"num_local_experts": 12, "intermediate_size": 32, "sliding_window": 8},
    "qwen3_moe": ROUTER_LOSS | {"num_experts": 4, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    "gpt_oss": ROUTER_LOSS | SLIDING | {"num_local_experts": 4, "head_dim": 16, "intermediate_size": 32},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "qwen3_next": ROUTER_LOSS
    | LINEAR
    | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "qwen3_5_text": LINEAR | {"rope_parameters": MROPE},
}
VISION = {
    "gemma3": {
        "text_config": SMALL | TEXT["gemma3_text"],
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 28,
            "patch_size": 14,
        },
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "text_config": SMALL | TEXT["qwen3_5_text"],
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 64,
            "num_position_embeddings": 16,
        },
    },
}
NAMES = [*TEXT, *VISION]


def architecture(name, dtype=torch.float32):
    if name in VISION:
        model = tiny_model(
            AutoConfig.for_model(name, **copy.deepcopy(VISION[name])), builder=AutoModelForImageTextToText
        )
    else:
        model = tiny_model(tiny_config(name, **copy.deepcopy(TEXT[name])))
    for key, buffer in model.named_buffers():
        if "correction_bias" in key:
            buffer.normal_(std=0.1)
    return model.to(dtype) if dtype != torch.float32 else model
