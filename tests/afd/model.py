"""A small DeepSeek-V3 checkpoint with random weights: one dense layer, and two of experts."""

import json

import safetensors.torch
import torch

HIDDEN, WIDTH, EXPERTS, VOCABULARY, LAYERS = 128, 128, 16, 256, 3
CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "float32",
    "num_hidden_layers": LAYERS,
    "first_k_dense_replace": 1,
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "moe_intermediate_size": WIDTH,
    # Plain attention, which needs no kernel but Triton's.
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "qk_nope_head_dim": 0,
    "qk_rope_head_dim": 0,
    "head_dim": 64,
    "max_position_embeddings": 64,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def _with_fp8_experts(weights):
    """Each of their matrices is one block, with one scale. Gives the config."""
    others = {name.removesuffix(".weight") for name in weights if ".experts." not in name}
    others.add("")  # vLLM gives this attention's projections no names.
    for name in [each for each in weights if ".experts." in each]:
        scale = weights[name].abs().max() / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scale.reshape(1, 1)
    method = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": sorted(others),
    }
    return CONFIG | {"quantization_config": method}


def write(folder, gates_seed=0, fp8=False):
    others, gates = (torch.Generator().manual_seed(seed) for seed in (100, gates_seed))

    def normal(*shape, std=None, random=others):
        return torch.randn(shape, generator=random) * (std or shape[-1] ** -0.5)

    weights = {
        "model.embed_tokens.weight": normal(VOCABULARY, HIDDEN, std=1),
        "model.norm.weight": torch.ones(HIDDEN),
        "lm_head.weight": normal(VOCABULARY, HIDDEN),
    }
    for number in range(LAYERS):
        layer = {f"self_attn.{each}_proj.weight": normal(HIDDEN, HIDDEN) for each in "qkvo"}
        for norm in ("input", "post_attention"):
            layer[f"{norm}_layernorm.weight"] = torch.ones(HIDDEN)
        networks = ["mlp"]
        if number >= CONFIG["first_k_dense_replace"]:
            networks = ["mlp.shared_experts", *(f"mlp.experts.{each}" for each in range(EXPERTS))]
            layer["mlp.gate.weight"] = normal(EXPERTS, HIDDEN, random=gates)
            layer["mlp.gate.e_score_correction_bias"] = normal(EXPERTS, std=0.1, random=gates)
        for network in networks:
            layer[f"{network}.gate_proj.weight"] = normal(WIDTH, HIDDEN)
            layer[f"{network}.up_proj.weight"] = normal(WIDTH, HIDDEN)
            layer[f"{network}.down_proj.weight"] = normal(HIDDEN, WIDTH)
        weights |= {f"model.layers.{number}.{name}": each for name, each in layer.items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_with_fp8_experts(weights) if fp8 else CONFIG))
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder
