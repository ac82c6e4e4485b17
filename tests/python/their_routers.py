"""The routers of Hugging Face transformers, taken from models that have no weights."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto

TOKENS = 128
# For defaults that are missing, dense, or too few to tell one rule from another.
FIELDS = {
    "deepseek_ocr2": {"num_experts_per_tok": 6, "mlp_layer_types": ["dense"] + ["sparse"] * 31},
    "deepseek_v2": {
        "num_experts_per_tok": 6,
        "topk_method": "group_limited_greedy",
        "n_group": 8,
        "topk_group": 3,
        "routed_scaling_factor": 16.0,
    },
    "diffusion_gemma": {"num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 8},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"moe_top_k": 2}},
    "dots1": {"n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 1},
    "gemma4": {
        "enable_moe_block": True,
        "num_experts": 16,
        "top_k_experts": 4,
        "moe_intermediate_size": 8,
    },
    "hunyuan_v1_moe": {"num_experts": 16, "moe_topk": 4, "head_dim": 128},
    "laguna": {"moe_routed_scaling_factor": 2.5, "moe_router_logit_softcapping": 3.0},
    "lfm2_moe": {"layer_types": ["conv"] * 32},
    "mistral4": {"n_group": 8, "topk_group": 2},
    "qwen4_exp": {"layer_types": ["linear_attention"] * 40},
    "step3p7": {"moe_router_scaling_factor": 3.0},
}


def moe_packages():
    """Each folder of transformers whose configs count experts, and the first of its model_types."""
    folder, packages = Path(transformers.__file__).parent / "models", {}
    for kind in configuration_auto.CONFIG_MAPPING_NAMES:
        if not kind.endswith(("_audio", "_vision")):
            packages.setdefault(configuration_auto.model_type_to_module_name(kind), kind)
    return {
        package: kind
        for package, kind in packages.items()
        for file in (folder / package).glob("configuration_*.py")
        if re.search(r"\n    (moe_)?n(um)?_(local_|routed_)?experts:", file.read_text())
    }


def config_of(package, kind):
    config = transformers.CONFIG_MAPPING[kind]()
    text = language_part(config)
    return config, type(text)(**FIELDS[package]) if package in FIELDS else text


def language_part(config):
    for name in ("thinker_config", "text_config"):
        config = getattr(config, name, None) or config
    return config


def _model_class(config):
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.MODEL_MAPPING[type(config)]
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    return next(
        each
        for name, each in vars(module).items()
        if name.endswith("Model")
        and "PreTrained" not in name
        and inspect.isclass(each)
        and type(config)
        in (getattr(each, "config_class", None), each.__annotations__.get("config"))
    )


def routers_of(config):
    """By layer: the module that chooses its experts."""
    with torch.device("meta"):
        model = _model_class(config)(copy.deepcopy(config))
    found = {}
    for name, each in model.named_modules():
        kind = type(each).__name__
        routes = re.search(r"(Router|MoEV1Gate|TopKGating)$", kind) and "self_att" not in name
        if routes or hasattr(each, "route_tokens_to_experts"):
            found.setdefault(int(re.search(r"\.(\d+)\.", name)[1]), each)
    return found


def fill(router, device):
    """Gives it random weights, and leaves out any experts that it has."""
    for name in ("experts", "shared_experts"):
        router._modules.pop(name, None)
    router.to_empty(device=device).float().eval().requires_grad_(False)
    for name, tensor in (*router.named_parameters(), *router.named_buffers()):
        if name == "tid2eid":
            order = torch.rand(1000, len(router.weight)).argsort()[:, : tensor.shape[1]]
            tensor.copy_(order.repeat(len(tensor) // 1000 + 1, 1)[: len(tensor)])
        elif "bias" in name:
            tensor.normal_(std=0.02)
        elif tensor.dim() == 2:
            tensor.normal_(std=tensor.shape[1] ** -0.5)
        else:
            tensor.uniform_(0.5, 1.5)
    return router


def run(router, hidden_size, experts):
    """Its logits, every column's weight, and the arrays that `route` needs beside the logits."""
    kind, device = type(router).__name__, next(router.parameters()).device
    hidden = torch.randn(1, TOKENS, hidden_size, device=device)
    state = {name.split(".")[-1]: each for name, each in router.state_dict().items()}
    arrays = {"bias": state.get("e_score_correction_bias", state.get("balancing_biases"))}
    if hasattr(router, "route_tokens_to_experts"):
        logits = torch.randn(TOKENS, experts, device=device)
        given = [logits] * (type(router).route_tokens_to_experts.__code__.co_argcount - 1)
        weights, ids = sorted(router.route_tokens_to_experts(*given), key=_is_ids)
        return logits, dense(logits, weights, ids), arrays
    extra = []
    for name in inspect.signature(type(router).forward).parameters:
        if name == "input_ids":
            extra = [torch.randint(1000, (TOKENS,), device=device)]
            arrays = {"input_ids": extra[0], "tid2eid": router.tid2eid}
        elif name.endswith("bias"):
            arrays["bias"] = torch.randn(experts, device=device) / 10
            extra = [arrays["bias"]]
    results = router(hidden if kind.startswith(("Afmoe", "Zaya")) else hidden[0], *extra)
    if kind == "Llama4Router":
        return results[1], results[0], arrays
    if kind.startswith("JetMoe"):
        _, tokens, weights, counts, logits = results
        ids = torch.arange(experts).repeat_interleave(torch.tensor(counts)).to(device)
        return logits, torch.zeros_like(logits).index_put((tokens, ids), weights), arrays
    (ids,) = filter(_is_ids, results)
    weights = next(each for each in results if not _is_ids(each) and each.shape == ids.shape)
    logits = next((each for each in results if each.shape[-1] == experts), None)
    if logits is None:
        logits = hidden[0] @ state["weight"].T
    if kind.startswith(("Laguna", "MuseSpark")):  # They return them capped or scaled.
        logits = hidden[0] @ state["weight"].T
    if "Gemma" in kind:
        logits, arrays["expert_scale"] = logits.log(), router.per_expert_scale
    if kind == "InklingTopkRouter":
        logits = hidden[0] @ router.weight.T
        shared = torch.arange(experts, logits.shape[1], device=device).expand(TOKENS, -1)
        weights, ids = torch.cat([weights, results[3]], 1), torch.cat([ids, shared], 1)
        arrays["expert_scale"] = router.global_scale.expand(logits.shape[1])
    return logits, dense(logits, weights, ids), arrays


def _is_ids(tensor):
    return not tensor.is_floating_point()


def dense(logits, weights, ids):
    return torch.zeros_like(logits).scatter(1, ids.long(), weights.float())
