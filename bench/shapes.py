"""The benchmarks' own models: their config.json, and their random weights."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor

Json = dict[str, Any]

_COMMON: Json = {
    "hidden_act": "silu",
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": 16384,  # No timed step has logits.
}
MODELS: dict[str, Json] = {
    # Four layers of Qwen3-30B-A3B.
    "qwen3": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "num_experts": 128,
        "moe_intermediate_size": 768,
    },
    # Four MoE layers of DeepSeek-V3: the whole router, an eighth of the heads and experts' width.
    "deepseek": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_hidden_layers": 4,
        "first_k_dense_replace": 0,
        "moe_layer_freq": 1,
        "hidden_size": 7168,
        "num_attention_heads": 128 // 8,
        "num_key_value_heads": 128 // 8,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 163840,
        "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 2048 // 8,
    },
    # Four layers of gpt-oss-120b.
    "gpt-oss": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 4,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "intermediate_size": 2880,
        "swiglu_limit": 7.0,
    },
}
_INT4: Json = {
    "type": "int",
    "num_bits": 4,
    "symmetric": True,
    "strategy": "group",
    "group_size": 128,
}
# Gates stay in bfloat16. So does attention, except in fp8.
QUANTIZATIONS: dict[str, Json] = {
    "fp8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(64)],
    },
    "mxfp4": {"quant_method": "mxfp4"},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", "re:.*mlp.gate$"],
    },
}


def config(model: str, quantization: str | None) -> Json:
    quantized = {"quantization_config": QUANTIZATIONS[quantization]} if quantization else {}
    return _COMMON | MODELS[model] | quantized


def _randomize(name: str, weight: Tensor, module: Any) -> None:
    if "scale_inv" in name:  # Of FP8, in blocks of 128.
        weight.fill_(2 ** round(-0.5 * math.log2(weight.shape[-1] * 128)))
    elif "weight_scale" in name and weight.dtype == torch.uint8:  # Of MXFP4, whose size is 2.9.
        weight.fill_(127 - round(math.log2(2.9 * math.sqrt(weight.shape[-1] * 32))))
    elif "weight_scale" in name:  # Of INT4, whose size is 4.3.
        sizes = getattr(module, "moe_config", module)  # vLLM's, or else SGLang's.
        inputs = sizes.intermediate_size_per_partition if "w2_" in name else module.hidden_size
        weight.fill_(1 / 4.3 / math.sqrt(inputs))
    elif "weight_packed" in name:  # Without -8, so that the mean is 0.
        low, high = (torch.randint_like(weight.view(torch.uint8), 1, 16) for _ in range(2))
        weight.view(torch.uint8).copy_(low | high << 4)
    elif weight.dtype == torch.float8_e4m3fn:
        for part in weight.chunk(16):
            part.copy_(torch.randn_like(part, dtype=torch.bfloat16))
    elif weight.dtype == torch.uint8:
        weight.random_(256)
    elif not weight.is_floating_point() or "weight_shape" in name:
        weight.zero_()
    elif name.endswith("bias"):
        weight.normal_(std=0.01)
    elif weight.ndim < 2:
        weight.fill_(1)
    elif "embed" in name:
        weight.normal_()
    else:
        weight.normal_(std=1e-7 if "lm_head" in name else weight.shape[-1] ** -0.5)


def randomize(model: torch.nn.Module) -> None:
    """Keeps activations near 1, so that tokens spread over the experts.

    The output's logits are tiny, so a seed alone decides a sampled token, the same in every run.
    """
    for name, weight in model.named_parameters():
        torch.manual_seed(zlib.crc32(name.encode()))  # A worker may have only some of them.
        _randomize(name, weight.data, model.get_submodule(name.rpartition(".")[0]))
