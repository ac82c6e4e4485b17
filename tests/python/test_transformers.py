"""`route` against the routers of Hugging Face transformers, configured from the same file."""

import importlib
import json
from pathlib import Path

import pytest
import torch
import transformers

import moeroute

# model_type: the module that implements it, and its router.
ROUTERS = {
    "deepseek_v2": ("deepseek_v2", "DeepseekV2TopkRouter"),
    "deepseek_v3": ("deepseek_v3", "DeepseekV3TopkRouter"),
    "deepseek_v32": ("deepseek_v32", "DeepseekV32TopkRouter"),
    "deepseek_v4": ("deepseek_v4", "DeepseekV4TopKRouter"),
    "glm4_moe": ("glm4_moe", "Glm4MoeTopkRouter"),
    "glm4_moe_lite": ("glm4_moe_lite", "Glm4MoeLiteTopkRouter"),
    "glm_moe_dsa": ("glm_moe_dsa", "GlmMoeDsaTopkRouter"),
    "gpt_oss": ("gpt_oss", "GptOssTopKRouter"),
    "granitemoe": ("granitemoe", "GraniteMoeTopKRouter"),
    "kimi_k2": ("deepseek_v3", "DeepseekV3TopkRouter"),
    "kimi_linear": ("kimi_linear", "KimiLinearTopkRouter"),
    "llama4_text": ("llama4", "Llama4Router"),
    "minimax_m2": ("minimax_m2", "MiniMaxM2TopKRouter"),
    "mixtral": ("mixtral", "MixtralTopKRouter"),
    "nemotron_h": ("nemotron_h", "NemotronHTopkRouter"),
    "olmoe": ("olmoe", "OlmoeTopKRouter"),
    "qwen2_moe": ("qwen2_moe", "Qwen2MoeTopKRouter"),
    "qwen3_moe": ("qwen3_moe", "Qwen3MoeTopKRouter"),
    "qwen3_next": ("qwen3_next", "Qwen3NextTopKRouter"),
}
TOKENS, HIDDEN, VOCABULARY = 512, 64, 100


def deepseek(experts, topk, scale, groups=1, kept=1):
    return {
        "n_routed_experts": experts,
        "num_experts_per_tok": topk,
        "routed_scaling_factor": scale,
        "n_group": groups,
        "topk_group": kept,
    }


def plain(experts, topk, name="num_local_experts"):
    return {name: experts, "num_experts_per_tok": topk}


# The routing fields of released models. What is left out must get the same default in both.
MODELS = {
    "deepseek_v2": {**deepseek(160, 6, 16.0, 8, 3), "topk_method": "group_limited_greedy"},
    "deepseek_v3": deepseek(256, 8, 2.5, 8, 4),
    "deepseek_v32": deepseek(256, 8, 2.5, 8, 4),
    "deepseek_v4": {
        **plain(256, 6, "n_routed_experts"),
        "routed_scaling_factor": 1.5,
        "num_hash_layers": 3,
        "num_hidden_layers": 43,
    },
    "glm4_moe": deepseek(160, 8, 2.5),
    "glm4_moe_lite": deepseek(64, 4, 1.8),
    "glm_moe_dsa": deepseek(256, 8, 2.5),
    "gpt_oss": plain(32, 4),
    "granitemoe": plain(32, 8),
    "kimi_k2": deepseek(384, 8, 2.827),
    "kimi_linear": {
        "num_experts": 896,
        "num_experts_per_token": 16,
        "num_expert_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
    },
    "llama4_text": plain(16, 1),
    "minimax_m2": plain(256, 8),
    "mixtral": plain(8, 2),
    "nemotron_h": deepseek(512, 22, 5.0),
    "olmoe": plain(64, 8, "num_experts"),
    "qwen2_moe": plain(60, 4, "num_experts"),
    "qwen3_moe": {**plain(128, 8, "num_experts"), "norm_topk_prob": True},
    "qwen3_next": plain(512, 10, "num_experts"),
}


def pytest_generate_tests(metafunc):
    models = {name: json.dumps({"model_type": name, **fields}) for name, fields in MODELS.items()}
    if folder := metafunc.config.getoption("--model-configs"):
        models |= {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.json"))}
    metafunc.parametrize("text", models.values(), ids=models)


def their_router(fields, *, hashed):
    kind = fields.pop("model_type")
    package, name = ROUTERS[kind]
    config = transformers.CONFIG_MAPPING[kind if kind in transformers.CONFIG_MAPPING else package](
        **fields
    )
    config.hidden_size, config.vocab_size = HIDDEN, VOCABULARY
    module = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    router = getattr(module, "DeepseekV4HashRouter" if hashed else name)(config).requires_grad_(
        False
    )
    for parameter in router.parameters():
        parameter.normal_(std=HIDDEN**-0.5)
    return router


def dense(logits, weights, ids):
    return torch.zeros_like(logits).scatter(1, ids.long(), weights)


def run_theirs(router, kind, config):
    """Returns the logits, every expert's weight, and the arrays that we need beside the logits."""
    hidden = torch.randn(TOKENS, HIDDEN)
    if kind == "llama4_text":
        weights, logits = router(hidden)
        return logits, weights, {}
    if kind == "granitemoe":
        ids, weights, logits = router(hidden)
        return logits, dense(logits, weights, ids), {}
    arrays, arguments = {}, []
    if config.hash_routing:
        router.tid2eid.copy_(torch.rand(VOCABULARY, config.num_experts).argsort()[:, : config.topk])
        arrays = {"input_ids": torch.randint(VOCABULARY, (TOKENS,)), "tid2eid": router.tid2eid}
        arguments = [arrays["input_ids"]]
    elif kind == "minimax_m2":
        arrays["bias"] = torch.randn(config.num_experts) / 10
        arguments = [arrays["bias"]]
    elif hasattr(router, "e_score_correction_bias"):
        arrays["bias"] = router.e_score_correction_bias.normal_(std=0.1)
    logits, weights, ids = router(hidden, *arguments)
    return logits, dense(logits, weights, ids), arrays


def test_same_experts_and_weights(text, device, tmp_path):
    (tmp_path / "config.json").write_text(text)
    fields = json.loads(text)
    fields = fields.get("text_config", fields)
    kind = fields["model_type"]
    if not any("expert" in name for name in fields):
        with pytest.raises(ValueError, match="dense model"):
            moeroute.RouterConfig.from_file(tmp_path)
        return
    for layer in [None, 0] if kind == "deepseek_v4" else [None]:
        torch.manual_seed(0)
        config = moeroute.RouterConfig.from_file(tmp_path, layer)
        logits, expected, arrays = run_theirs(
            their_router(dict(fields), hashed=layer == 0), kind, config
        )
        routes = moeroute.local().route(
            config, logits.to(device), **{name: array.to(device) for name, array in arrays.items()}
        )
        actual = dense(logits, routes.weights.cpu(), routes.ids.cpu())
        assert torch.equal(actual != 0, expected != 0)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
