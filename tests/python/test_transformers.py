"""Every MoE model of Hugging Face transformers: its config, its routers, and `use`."""

import copy
import json
import re
from pathlib import Path

import pytest
import their_routers
import torch
import transformers

import moeroute
import moeroute.transformers
from moeroute import _native

PACKAGES = their_routers.moe_packages()
REFUSED = {
    "doge": "dense model",
    "nllb_moe": "capacity limits",
    "switch_transformers": "capacity limits",
    "vitpose_backbone": "whose router is known",  # It has experts, and no router.
}
# Their routers leave the scale to the block that calls them.
SCALED_LATER = ("beam", "laguna", "minimax_m3_vl", "step3p7")
NO_STAND_IN = ("jetmoe", "zaya")


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        folder = metafunc.config.getoption("--model-configs")
        absent = pytest.param(None, marks=pytest.mark.skip(reason="needs --model-configs FOLDER"))
        paths = sorted(Path(folder).glob("*.json")) if folder else [absent]
        metafunc.parametrize("path", paths, ids=lambda path: path and path.stem)


def layers_with_routers(fields, count):
    configs = {}
    for layer in range(count):
        try:
            configs[layer] = moeroute.RouterConfig.from_dict(fields, layer)
        except ValueError as error:
            if "which has no router" not in str(error):
                raise
    return configs


def expect_their_routers(fields, text, device):
    """Gives one router of each kind that the model has."""
    package = type(text).__module__.split(".")[-2]
    routers = their_routers.routers_of(text)
    configs = layers_with_routers(fields, max(routers) + 1)
    assert list(configs) == list(routers)
    kinds = {config: routers[layer] for layer, config in configs.items()}
    for config, router in kinds.items():
        torch.manual_seed(0)
        their_routers.fill(router, device)
        logits, expected, arrays = their_routers.run(router, text.hidden_size, config.num_experts)
        routes = moeroute.local().route(config, logits, **arrays)
        actual = their_routers.dense(logits, routes.weights, routes.ids)
        if package in SCALED_LATER:
            expected *= config.routed_scaling_factor
        elif package == "openai_privacy_filter":
            expected *= config.topk
        elif package == "zaya":
            actual[:, -1] = 0
        assert torch.equal(actual != 0, expected != 0)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    return {routers[layer]: layer for layer in configs if routers[layer] in kinds.values()}


def model_of(text, routers):
    """As much of a model as `use` needs."""
    model = torch.nn.Module()
    model.config = text
    model.layers = torch.nn.ModuleDict(
        {str(layer): torch.nn.ModuleDict({"gate": router}) for router, layer in routers.items()}
    )
    return model


@pytest.mark.parametrize("package", PACKAGES)
def test_every_model_type(package, device):
    whole, text = their_routers.config_of(package, PACKAGES[package])
    if package in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[package]):
            moeroute.RouterConfig.from_dict(whole.to_dict())
        return
    fields = (text if package in their_routers.FIELDS else whole).to_dict()
    routers = expect_their_routers(fields, text, device)
    ours = moeroute.RouterConfig.from_dict(fields)
    if package not in their_routers.FIELDS:
        assert moeroute.RouterConfig.from_dict({"model_type": text.model_type}) == ours
    if package in NO_STAND_IN:
        with pytest.raises(ValueError, match="a router that moeroute can stand in for"):
            moeroute.transformers.use(model_of(text, routers))
        return

    def results():
        torch.manual_seed(1)
        return [their_routers.run(each, text.hidden_size, ours.num_experts)[1] for each in routers]

    expected = results()
    with moeroute.transformers.use(model_of(text, routers)):
        assert all({"forward", "route_tokens_to_experts"} & set(vars(each)) for each in routers)
        torch.testing.assert_close(results(), expected, atol=2e-5, rtol=0)


def test_a_real_file(path):
    fields = json.loads(path.read_text())
    if "expert" not in path.read_text():
        with pytest.raises(ValueError, match="dense model"):
            moeroute.RouterConfig.from_file(path)
        return
    assert moeroute.RouterConfig.from_file(path) == moeroute.RouterConfig.from_dict(fields)
    inner = fields.get("text_config", fields.get("language_config", {}))
    known = [each for each in (fields, inner) if each.get("model_type") in PACKAGES.values()]
    if not known:
        pytest.skip("it is read, but this transformers does not have its type")
    # transformers refuses some files' values of these, which have no bearing on a router.
    other = re.compile("hidden_act|lora_rank|rope_parameters|qk_.*_dim")
    theirs = {key: each for key, each in known[0].items() if not other.search(key)}
    config = transformers.CONFIG_MAPPING[theirs["model_type"]].from_dict(copy.deepcopy(theirs))
    expect_their_routers(fields, their_routers.language_part(config), "cpu")


def test_the_docs_list_the_table():
    table = _native.model_table()
    assert table in (Path(__file__).parents[2] / "docs/models.md").read_text(), f"Write:\n{table}"


def test_from_dict_takes_only_a_dict():
    with pytest.raises(ValueError, match=r"as from config\.to_dict\(\), got MixtralConfig"):
        moeroute.RouterConfig.from_dict(transformers.MixtralConfig())


def small_model(kind="deepseek_v3", **fields):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 3}
    if kind == "deepseek_v3":
        fields |= {"n_routed_experts": 32, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **fields, num_attention_heads=2, num_key_value_heads=2, initializer_range=0.2
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("served", [False, True], ids=["local", "served"])
def test_a_whole_model_keeps_its_tokens_and_its_gradients(served, device, tmp_path):
    model, prompt = small_model().to(device), torch.arange(2, 12, device=device).view(2, 5)

    def results():
        model.zero_grad()
        model(prompt, labels=prompt).loss.backward()
        tokens = model.generate(prompt, max_new_tokens=4, do_sample=False)
        return tokens, [each.grad for each in model.parameters()]

    expected = results()
    with moeroute.serve(f"unix:{tmp_path}/s") as server:
        (address,) = server.addresses
        handle = moeroute.transformers.use(model, moeroute.connect(address) if served else None)
        torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-3)
        layers = json.loads(_native.activity(address, ["", "", ""]))["layers"]
    assert [each["layer"] for each in layers] == ([1, 2] if served else [])
    handle.remove()
    assert torch.equal(results()[0], expected[0])


def test_use_is_never_bypassed_in_silence():
    with pytest.raises(ValueError, match="is a dense model"):
        moeroute.transformers.use(small_model("llama"))
    model = small_model().bfloat16()
    model.model.layers[2].mlp.gate.routed_scaling_factor = 7
    with pytest.warns(UserWarning, match=r"1 routers .*layers\.2\.mlp\.gate: its results are not"):
        moeroute.transformers.use(model)
    with pytest.raises(ValueError, match="replaced its method already"):
        moeroute.transformers.use(model)


@pytest.mark.parametrize(
    "fields",
    [
        {
            "model_type": "gemma4_text",
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
        },
        {"model_type": "inkling", "n_routed_experts": 6, "num_experts_per_tok": 2},
    ],
)
def test_a_call_without_the_models_scale_is_refused(fields):
    with pytest.raises(ValueError, match="expert_scale must be given"):
        moeroute.local().route(moeroute.RouterConfig.from_dict(fields), torch.zeros(1, 8))


def test_a_configs_scale_and_cap_are_applied():
    logits = torch.linspace(-9, 9, 256)[None]
    for fields, adjusted in (
        ({"model_type": "laguna", "moe_router_logit_softcapping": 3}, 3 * (logits / 3).tanh()),
        ({"model_type": "muse_spark", "output_multiplier": 0.25}, logits / 4),
    ):
        weights = moeroute.local().route(moeroute.RouterConfig.from_dict(fields), logits).weights
        scores = adjusted.sigmoid().topk(8).values
        torch.testing.assert_close(weights, scores / scores.sum(), atol=1e-7, rtol=0)


def test_a_draft_has_its_own_sizes():
    fields = {"model_type": "deepseek_v41", "num_hidden_layers": 40, "num_nextn_predict_layers": 3}
    fields |= {
        "n_routed_experts": 384,
        "dspark_n_routed_experts": 128,
        "dspark_num_experts_per_tok": 3,
    }
    configs = [moeroute.RouterConfig.from_dict(fields, layer) for layer in (39, 40)]
    assert [(each.num_experts, each.topk) for each in configs] == [(384, 6), (128, 3)]
