"""The torch ops' gradients, against those of routers in plain PyTorch."""

import pytest
import torch
from torch.nn import functional

from moeroute import ops, vllm_ops

ROWS, EXPERTS = 6, 16
WEIGHTS = {"renormalize": True, "routed_scaling_factor": 2.5}
GROUPS = {"num_expert_group": 4, "topk_group": 2, "topk": 3}


def shares(scores, ids):
    picked = scores.gather(1, ids)
    return 2.5 * picked / picked.sum(1, keepdim=True)


def mixer(logits, ids):
    weights = []
    for slot in ids.split(1, 1):
        own = logits.gather(1, slot)
        near = (own - logits) / logits.abs().clamp(min=own) <= 0.6
        weights.append(torch.where(near, logits, -torch.inf).softmax(1).gather(1, slot))
        logits = logits.scatter(1, slot, -1e9)
    return torch.cat(weights, 1)


def each_row(x, *values):
    return torch.tensor(values, device=x.device).expand(len(x), -1)


# An op on logits and a vector by expert, and the same weights from those and the op's ids.
CASES = {
    "grouped": (
        lambda x, v: ops.grouped_topk(x, v, **GROUPS, **WEIGHTS, scoring_func="sigmoid"),
        lambda x, v, ids: shares(x.sigmoid(), ids),
    ),
    "vllms_grouped": (
        lambda x, v: vllm_ops.grouped_topk(x, 4, 2, 3, True, 2.5, v, 1),
        lambda x, v, ids: shares(x.sigmoid(), ids),
    ),
    "sigmoid": (
        lambda x, v: ops.topk_sigmoid(x, v, topk=3),
        lambda x, v, ids: x.sigmoid().gather(1, ids),
    ),
    "softmax": (
        lambda x, v: ops.topk_softmax(x, topk=3),
        lambda x, v, ids: x.softmax(1).gather(1, ids),
    ),
    "sqrt_softplus": (
        lambda x, v: ops.topk_sqrt_softplus(x, v, topk=3, **WEIGHTS),
        lambda x, v, ids: shares(functional.softplus(x).sqrt(), ids),
    ),
    "hash": (
        lambda x, v: ops.topk_hash(x, each_row(x, 0)[:, 0], each_row(x, 5, 2), **WEIGHTS),
        lambda x, v, ids: shares(functional.softplus(x).sqrt(), ids),
    ),
    "replay": (
        lambda x, v: ops.route(x, replay_ids=each_row(x, 7, 0), topk=2, **WEIGHTS),
        lambda x, v, ids: shares(x.softmax(1), each_row(x, 7, 0)),
    ),
    "expert_scale": (
        lambda x, v: ops.route(x, expert_scale=v, topk=3, **WEIGHTS),
        lambda x, v, ids: shares(x.softmax(1), ids) * v[ids],
    ),
    "capped_logits": (
        lambda x, v: ops.route(x, topk=3, logit_scale=1.5, logit_softcap=2.0, **WEIGHTS),
        lambda x, v, ids: shares((2 * (0.75 * x).tanh()).softmax(1), ids),
    ),
    "sparse_mixer": (
        lambda x, v: ops.route(x, topk=2, rule="sparse_mixer", jitter=0.3),
        lambda x, v, ids: mixer(x, ids),
    ),
    "shared_logits": (
        lambda x, v: ops.route(x, topk=3, scoring_func="sigmoid", num_shared_logits=2, **WEIGHTS),
        lambda x, v, ids: shares(x.sigmoid(), ids),
    ),
    "from_hidden_states": (
        lambda x, v: ops.route(hidden_states=x, gate_weight=v.diag(), gate_bias=v, topk=3),
        lambda x, v, ids: functional.linear(x, v.diag(), v).softmax(1).gather(1, ids),
    ),
    "gate": (
        lambda x, v: (ops.gate(x, v.diag(), v), each_row(x, 0)),
        lambda x, v, ids: functional.linear(x, v.diag(), v),
    ),
    "shared_experts": (
        lambda x, v: ops.append_shared_experts(x[:, :2], each_row(x, 0, 1), num_experts=2),
        lambda x, v, ids: functional.pad(x[:, :2], (0, 1), value=1),
    ),
    "dispatch": (
        lambda x, v: ops.dispatch_plan(each_row(x, 1, -1), x[:, :2], ffn_size=1, expert_per_rank=2)[
            ::-1
        ],
        lambda x, v, ids: torch.cat([x[:, 1], x[:, 0]]),
    ),
}


def variables(device):
    torch.manual_seed(0)
    sizes = (ROWS, EXPERTS), (EXPERTS,)
    return [torch.randn(size, device=device, requires_grad=True) for size in sizes]


def gradients(weights, inputs):
    pull = torch.arange(weights.numel(), device=weights.device).view(weights.shape).cos()
    return torch.autograd.grad((weights * pull).sum(), inputs, materialize_grads=True)


@pytest.mark.parametrize("case", CASES)
def test_weights_and_gradients_are_plain_pytorchs(case, device):
    inputs, (ours, plain) = variables(device), CASES[case]
    weights, ids, *_ = ours(*inputs)
    expected = plain(*inputs, ids.long())
    torch.testing.assert_close(weights, expected)
    torch.testing.assert_close(gradients(weights, inputs), gradients(expected, inputs))


def test_a_compiled_graph_has_them_too(device):
    inputs, (ours, _) = variables(device), CASES["from_hidden_states"]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(gradients(each(*inputs)[0], inputs) for each in (compiled, ours)))


def test_rows_without_routes_of_their_own_get_none_and_spoil_none(device):
    states, vector = variables(device)
    spoilt = states.detach().clone()
    spoilt[[2, 5]] = torch.nan  # A fallback, and a dead row.
    masks = {
        "is_padding": torch.arange(ROWS, device=device) == 3,
        "live_rows": torch.tensor([4], dtype=torch.int32, device=device),
    }

    def of(rows, **others):
        weights, *_ = ops.route(hidden_states=rows, gate_weight=vector.diag(), **GROUPS, **others)
        return gradients(weights, [rows, vector])

    by_row, by_weight = of(spoilt.requires_grad_(), **masks)
    assert not by_row[2:].any()
    torch.testing.assert_close((by_row[:2], by_weight), of(states[:2]))


def test_constant_weights_claim_none(device):
    like, _ = variables(device)
    assert not ops.balanced(like, num_experts=EXPERTS, topk=2, ep_size=2)[0].requires_grad


def test_only_rows_that_fell_back_lose_their_gradient(device):
    logits = torch.zeros(4, EXPERTS, device=device)
    logits[1, 5:] = -torch.inf  # It has the ids and weights of a fallback, as row 0 has.
    logits[2, 2:] = -torch.inf
    logits[3] = torch.linspace(-93, -90, EXPERTS)  # Its sigmoids are subnormal.
    logits.requires_grad_()
    options = {"scoring_func": "sigmoid", "renormalize": True, "group_score": "max", **GROUPS}
    weights, ids = ops.grouped_topk(logits, **options)
    assert ids[:3].tolist() == [[0, 1, 2]] * 3
    (found,) = gradients(weights, [logits])
    assert (found.any(1)[:3].tolist(), bool(found.isfinite().all())) == ([True, True, False], True)


def test_weights_that_were_rounded_far_from_the_formula_keep_their_gradient(device):
    logits = torch.full((1, EXPERTS), -15.0, device=device, dtype=torch.float16, requires_grad=True)
    scores = logits + torch.linspace(-1.5, -2, EXPERTS, device=device).half()
    weights, ids = ops.grouped_topk(
        scores, **GROUPS, **WEIGHTS, scoring_func="sigmoid", precision="input"
    )
    expected = gradients(shares(scores.float().sigmoid(), ids.long()), [scores])
    torch.testing.assert_close(gradients(weights, [scores]), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", ["from_hidden_states", "gate"])
def test_autocast_leaves_them_in_float32(case, compiled, device):
    inputs, (ours, _) = variables(device), CASES[case]
    expected = gradients(ours(*inputs)[0], inputs)
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(gradients(run(*inputs)[0], inputs), expected, atol=1e-5, rtol=0)
