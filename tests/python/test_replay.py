"""Recording a transformers model's experts, and replaying them."""

import base64
import copy
import functools
import gc
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import moeroute
import moeroute.transformers
from moeroute import _native

EXPERTS, TOPK = 8, 2
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 3}
KINDS = {
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": 8,
        "mlp_only_layers": [0],
        "norm_topk_prob": True,
    },
    "mixtral": {"num_local_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 8,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
    },
    "llama4_text": {"num_local_experts": EXPERTS, "intermediate_size_mlp": 16, "head_dim": 16},
    "phimoe": {"num_local_experts": EXPERTS, "input_jitter_noise": 0.2},
    "hunyuan_v1_moe": {"num_experts": EXPERTS, "moe_topk": TOPK, "head_dim": 16},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": EXPERTS,
        "top_k_experts": TOPK,
        "moe_intermediate_size": 8,
        "hidden_size_per_layer_input": 0,
    },
}


def small(kind="qwen3_moe", device="cpu"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        **SIZES,
        **KINDS[kind],
        num_experts_per_tok=TOPK,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.2,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(device)


def tokens_of(*shape, seed=0, device="cpu"):
    return torch.randint(1, 64, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def drawn(*shape, seed=0):
    """Experts that no model would choose."""
    return torch.rand(*shape, EXPERTS, generator=torch.Generator().manual_seed(seed)).argsort()[
        ..., :TOPK
    ]


def used(handle, model, ids, *given, **named):
    with handle.replay(ids), handle.record() as recording:
        model(*given, **named)
    return recording.ids


def gradients(model):
    found = {
        name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None
    }
    model.zero_grad()
    return found


def plain_replay(model, tokens, ids):
    """Qwen3's loss with those experts, and nothing of moeroute."""

    def route(gate, own, states):
        logits = states.flatten(0, -2) @ gate.weight.T
        weights = logits.softmax(1).gather(1, own)
        return logits, weights / weights.sum(1, keepdim=True), own

    gates = [layer.mlp.gate for layer in model.model.layers[1:]]
    for gate, own in zip(gates, ids.flatten(0, 1).to(tokens.device).unbind(1), strict=True):
        gate.forward = functools.partial(route, gate, own)
    loss = model(tokens, labels=tokens).loss
    for gate in gates:
        del gate.forward
    return loss


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_recording_follows_generate_and_can_be_replayed(kind, cache, device):
    model, prompts = small(kind, device), tokens_of(3, 5, device=device)
    mask = (torch.arange(5) >= torch.arange(3)[:, None]).long().to(device)
    expected = model.generate(prompts, attention_mask=mask, max_new_tokens=4, do_sample=False)
    with moeroute.transformers.use(model) as handle:
        with handle.record() as recording:
            tokens = model.generate(
                prompts, attention_mask=mask, max_new_tokens=4, do_sample=False, use_cache=cache
            )
        ids, mask = recording.ids, nn.functional.pad(mask, (0, 4), value=1)
        assert torch.equal(tokens, expected)
        assert (ids.shape[:2], ids.shape[3], ids.element_size()) == ((3, 8), TOPK, 2)
        assert torch.equal((ids >= 0).all((2, 3)), mask[:, :-1].bool())
        whole = {
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp_min(0),
            "labels": tokens.where(mask > 0, -100),
        }
        with handle.replay(ids) as replay:
            loss = model(tokens, **whole).loss
        assert (replay.agreement, replay.routes) == (1, (ids >= 0).sum())
        torch.testing.assert_close(loss, model(tokens, **whole).loss)
        others = drawn(3, 9, ids.shape[2])
        with handle.replay(others) as replay:
            assert not torch.isclose(model(tokens, **whole).loss, loss)
        assert 0.1 < replay.agreement < 0.5


@pytest.mark.parametrize(
    "way", ["plain", "checkpoints", "reentrant", "compiled", "compiled checkpoints", "removed"]
)
def test_gradients_are_those_of_a_plain_replay_whenever_backward_comes(way, device):
    model = small(device=device).train()
    model.set_experts_implementation("batched_mm")  # The default's backward does not compile.
    batches = [
        (tokens_of(2, 6, seed=seed, device=device), drawn(2, 6, 2, seed=seed)) for seed in range(2)
    ]
    fresh = tokens_of(2, 6, seed=9, device=device)
    sum(
        [model(fresh, labels=fresh).loss, *(plain_replay(model, *each) for each in batches)]
    ).backward()
    expected = gradients(model)
    if way not in ("plain", "compiled"):
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    handle = moeroute.transformers.use(model)
    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager") if "compiled" in way else model
    losses = [] if way == "removed" else [run(fresh, labels=fresh).loss]
    for tokens, ids in batches:
        with handle.replay(ids):
            losses.append(run(tokens, labels=tokens).loss)
    if way == "removed":
        handle.remove()
        model(fresh, labels=fresh).loss.backward()
        sum(losses).backward()
        assert "forward" not in vars(model.model.layers[1].mlp.gate)
    else:
        with handle.replay(drawn(2, 6, 2, seed=7)) as unused, handle.record() as recording:
            sum(losses).backward()
        assert unused.routes == 0
        with pytest.raises(ValueError, match="got no pass"):
            _ = recording.ids
    torch.testing.assert_close(gradients(model), expected, atol=1e-5, rtol=1e-4)


def test_without_a_block_the_routers_compile_whole_again():
    model, tokens = small(), tokens_of(1, 4)
    handle, gate = moeroute.transformers.use(model), model.model.layers[1].mlp.gate
    with handle.replay(drawn(1, 4, 2)):
        model(tokens, labels=tokens).loss.backward()
    gc.collect()
    torch.compiler.reset()
    states = torch.randn(4, 32)
    torch.testing.assert_close(
        torch.compile(lambda x: gate(x), fullgraph=True, backend="aot_eager")(states), gate(states)
    )


def test_under_autocast_it_takes_the_ids_and_the_gate_learns(device):
    model, tokens, ids = (
        small(device=device).train(),
        tokens_of(2, 6, device=device),
        drawn(2, 6, 2),
    )
    model.set_experts_implementation("eager")
    plain_replay(model, tokens, ids).backward()
    name = "model.layers.2.mlp.gate.weight"
    expected = gradients(model)[name]
    model.gradient_checkpointing_enable()
    with (
        moeroute.transformers.use(model) as handle,
        handle.replay(ids),
        torch.autocast(device, torch.bfloat16),
    ):
        model(tokens, labels=tokens).loss.backward()
    assert torch.cosine_similarity(gradients(model)[name].flatten(), expected.flatten(), 0) > 0.99


def as_engine(form, ids):
    """A request's, with a row of zeros for the dense layer."""
    whole = np.pad(ids.numpy(), ((0, 0), (1, 0), (0, 0)))
    np.save(file := io.BytesIO(), whole.astype(np.uint8))
    return {
        "uint8": whole.astype(np.uint8),
        "uint16": torch.from_numpy(whole.astype(np.uint16)),
        "vllm's server": base64.b64encode(file.getvalue()).decode(),
        "sglang's server": base64.b64encode(whole.astype(np.int32).tobytes()).decode(),
        "sglang's helper": whole.astype(np.int32).flatten(),
    }[form]


@pytest.mark.parametrize("layout", ["left", "right", "packed"])
@pytest.mark.parametrize(
    "form", ["uint8", "uint16", "vllm's server", "sglang's server", "sglang's helper"]
)
def test_the_engines_requests_are_laid_over_the_batch(form, layout):
    model, requests = small(), [drawn(length - 1, 2, seed=length) for length in (3, 5)]
    handle, given = moeroute.transformers.use(model), [as_engine(form, each) for each in requests]
    if layout == "packed":
        ids = used(
            handle,
            model,
            given,
            tokens_of(1, 8),
            position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]]),
        )
        found = ids[0, :2], ids[0, 3:7]
    else:
        mask = torch.tensor([[0, 0, 1, 1, 1] if layout == "left" else [1, 1, 1, 0, 0], [1] * 5])
        ids = used(handle, model, given, tokens_of(2, 5), attention_mask=mask)
        found = ids[0][mask[0] > 0][:2], ids[1, :4]
    assert [each.tolist() for each in found] == [each.tolist() for each in requests]
    assert used(handle, model, given[1], tokens_of(1, 5))[0, :4].tolist() == requests[1].tolist()


def test_a_token_without_ids_is_routed_afresh():
    model, tokens = small(), tokens_of(1, 6)
    expected = model(tokens).logits
    handle = moeroute.transformers.use(model)
    with handle.record() as own:
        model(tokens)
    ids = own.ids.clone()
    ids[0, 1], ids[0, 2, 0, 1], ids[0, 3] = -1, -1, 0
    with handle.replay(ids[:, :-1]) as replay:
        torch.testing.assert_close(model(tokens).logits, expected)
    assert replay.routes == 5 * TOPK


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (drawn(2, 6, 4), r"\[batch, tokens, 2 or 3, 2\] .* got \[2, 6, 4, 2\]"),
        (drawn(3, 6, 2), r"must be \[2, 6, 2, 2\] for this batch.* got \[3, 6, 2, 2\]"),
        (drawn(2, 4, 2), r"must be \[2, 6, 2, 2\] for this batch.* got \[2, 4, 2, 2\]"),
        ([drawn(5, 2), drawn(3, 2)], r"of \[6, 6\] tokens .* got \[\[5, 2, 2\], \[3, 2, 2\]\]"),
        (drawn(2, 6, 2) + 1, "below this model's 8 experts, got 8"),
        (np.zeros((2, 5, 3, 2), np.uint8), "all zeros in layer 1"),
        ([drawn(5, 2), 0 * drawn(5, 2)], "all zeros in layer 1"),
        (torch.ones(2, 6, 2, 2, dtype=torch.int32), r"once each, got \[1, 1\]"),
        (drawn(2, 6, 2).float(), "must be integers, got torch.float32"),
        ([None, None], "must be integers, got NoneType"),
        ("not base64", "must be an engine's base64"),
    ],
)
def test_ids_for_something_else_are_refused(ids, message):
    model = small()
    with moeroute.transformers.use(model) as handle, pytest.raises(ValueError, match=message):
        used(handle, model, ids, tokens_of(2, 6))


def test_what_a_recording_cannot_follow_is_refused():
    model = small()
    handle = moeroute.transformers.use(model)
    with handle.record(), pytest.raises(ValueError, match="num_beams must be 1"):
        model.generate(tokens_of(1, 3), num_beams=2, max_new_tokens=3)
    with handle.record():
        model(tokens_of(2, 3))
        with pytest.raises(ValueError, match="must be of one batch"):
            model(tokens_of(2, 3, seed=1))


def test_a_copy_of_the_model_replays_nothing():
    model, tokens = small(), tokens_of(1, 6)
    expected = model(tokens).logits
    with moeroute.transformers.use(model) as handle, handle.replay(drawn(1, 6, 2)):
        torch.testing.assert_close(copy.deepcopy(model)(tokens).logits, expected)


@pytest.mark.parametrize("replays", [False, True])
def test_a_server_counts_a_recomputed_route_once(tmp_path, replays):
    model, tokens, ids = small().train(), tokens_of(3, 10), drawn(3, 10, 2)
    model.gradient_checkpointing_enable()
    with moeroute.serve(f"unix:{tmp_path}/s") as server:
        handle = moeroute.transformers.use(model, moeroute.connect(server.addresses[0]))
        with handle.replay(ids) if replays else handle:
            model(tokens, labels=tokens).loss.backward()
        loads = [
            each["load"]
            for each in json.loads(_native.activity(server.addresses[0], ["", "", ""]))["layers"]
        ]
    assert [sum(each) for each in loads] == [60, 60]
    assert (loads[0] == ids[:, :, 0].flatten().bincount().tolist()) == replays


class Adapted(nn.Module):
    """As a LoRA layer is built."""

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(base.in_features, base.out_features, bias=False)

    @property
    def weight(self):
        return self.base.weight

    def forward(self, states):
        return self.base(states) + self.extra(states)


@pytest.mark.parametrize(
    ("kind", "gate"), [("gemma4_text", "router.proj"), ("hunyuan_v1_moe", "mlp.gate.wg")]
)
def test_an_adapter_that_comes_later_is_used_and_learns(kind, gate):
    model, tokens = small(kind), tokens_of(2, 6)
    handle, layer = moeroute.transformers.use(model), model.model.layers[1]
    layer.set_submodule(gate, Adapted(layer.get_submodule(gate)))
    with handle.record() as recording:
        model(tokens)
    with handle.replay(recording.ids):
        model(tokens, labels=tokens).loss.backward()
    ours = gradients(model)
    handle.remove()
    model(tokens, labels=tokens).loss.backward()
    assert ours[f"model.layers.1.{gate}.extra.weight"].any()
    torch.testing.assert_close(ours, gradients(model), atol=1e-4, rtol=1e-3)


def test_a_later_change_of_the_router_is_followed():
    model, tokens = small(), tokens_of(2, 6)
    handle = moeroute.transformers.use(model)
    gate = model.model.layers[1].mlp.gate
    gate.top_k, gate.norm_topk_prob = 3, False
    with handle.record() as recording:
        ours = model(tokens).logits
    assert (recording.ids >= 0).sum(3).unique(dim=0).unique(dim=1).tolist() == [[[3, 2]]]
    assert torch.equal(used(handle, model, recording.ids, tokens), recording.ids)
    handle.remove()
    torch.testing.assert_close(ours, model(tokens).logits)


def test_a_router_keeps_its_noise_in_training():
    model, tokens = small("phimoe").train(), tokens_of(2, 6)

    def step(seed=1):
        torch.manual_seed(seed)
        model(tokens, labels=tokens).loss.backward()
        return gradients(model)

    expected = step()
    with moeroute.transformers.use(model) as handle:
        torch.testing.assert_close(step(), expected)
        with handle.record() as recording:
            torch.testing.assert_close(step(), expected)
        with handle.replay(recording.ids), handle.record() as again:
            first, second = step(2), step(3)
    assert torch.equal(again.ids, recording.ids)
    assert not torch.equal(first["lm_head.weight"], second["lm_head.weight"])


def test_a_router_that_differs_on_a_few_rows_or_is_not_recognised_is_named():
    model = small("mixtral").bfloat16()
    gates = [layer.mlp.gate for layer in model.model.layers]

    class SlyRouter(type(gates[0])):
        def forward(self, states):
            logits, weights, ids = super().forward(states)
            return logits, weights, ids.where(logits[:, :1] < 2, (ids + 1) % EXPERTS)

    gates[0].__class__ = SlyRouter
    gates[1].__class__ = type("Chooser", (type(gates[1]),), {})
    with pytest.warns(
        UserWarning, match=r"0\.mlp\.gate: its experts are not.*1\.mlp\.gate: .*a Chooser"
    ):
        handle = moeroute.transformers.use(model)
    with (
        pytest.raises(ValueError, match=r"every router must be moeroute's.*layers\.0"),
        handle.record(),
    ):
        pass


def test_the_example_runs():
    example = Path(__file__).parents[2] / "examples/replay.py"
    lines = subprocess.check_output(
        [sys.executable, example, "--random", "--tokens=16"], text=True
    ).splitlines()
    afresh, replayed = (float(each[18:].split("%")[0]) for each in lines[1:3])
    assert afresh >= replayed == 0
    assert "of the replayed routes" in lines[3]
