"""The comparison behind the vLLM plugin's shadow mode, which needs no vLLM."""

import pytest
import torch

import moeroute
from moeroute._api.results import Topk
from moeroute._engine.shadow_mode import KINDS, classify

EQUAL, TIED, DIFFERENT = torch.eye(3, dtype=torch.int64).tolist()
FLAT = moeroute.RouterConfig(num_experts=4, topk=2)
GROUPED = moeroute.RouterConfig(
    num_experts=6, topk=2, num_expert_group=3, topk_group=1, scoring_func="sigmoid"
)


def kind_of(config, logits, ids, device, bias=None, dtype=torch.float32, scale=1.0):
    """Their weights are ours for the same experts, times `scale`."""
    logits = torch.tensor([logits], device=device, dtype=dtype)
    bias = bias and torch.tensor(bias, device=device)
    ours = moeroute.local().route(config, logits, bias)
    by_expert = dict(zip(ours.ids[0].tolist(), ours.weights[0].tolist(), strict=True))
    weights = torch.tensor([[by_expert.get(each, 0) * scale for each in ids]], device=device)
    theirs = torch.tensor([ids], device=device)
    counts, ours = torch.zeros(4, dtype=torch.int64, device=device), Topk(ours.weights, ours.ids)
    return classify(config, logits, bias, ours, Topk(weights, theirs), counts).tolist()[:3]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([0, 1], EQUAL),
        ([1, 0], EQUAL),
        ([2, 0], TIED),
        ([1, 2], DIFFERENT),
        ([0, 3], DIFFERENT),
        ([0, 0], DIFFERENT),
        ([0, -1], DIFFERENT),
        ([0, 2**40], DIFFERENT),
    ],
)
def test_experts_are_compared_as_sets(device, ids, expected):
    assert kind_of(FLAT, [3, 2, 2, 1], ids, device) == expected


def test_rounding_is_that_of_the_logits(device):
    for dtype, weights, experts in (
        (torch.bfloat16, EQUAL, TIED),
        (torch.float32, DIFFERENT, DIFFERENT),
    ):
        logits = [3, 1, 1 - 2**-7, 0]
        assert kind_of(FLAT, logits, [0, 1], device, dtype=dtype, scale=1.01) == weights
        assert kind_of(FLAT, logits, [0, 2], device, dtype=dtype) == experts


def test_groups_tie_by_their_own_score(device):
    logits, bias = [0, 0, 0, 0, 0, 0], [0.25, 0.25, 0.5, 0.0, 0.375, 0.0]
    kinds = [
        kind_of(GROUPED, logits, ids, device, bias) for ids in ([0, 1], [2, 3], [4, 5], [2, 4])
    ]
    assert kinds == [EQUAL, TIED, DIFFERENT, DIFFERENT]


def test_counts_add_up_and_padding_is_equal(device):
    config = moeroute.RouterConfig(num_experts=64, topk=40)
    logits = torch.randn(301, 64, device=device)
    routes = moeroute.local().route(config, logits, is_padding=logits[:, 0] > 0)
    ours, counts = Topk(routes.weights, routes.ids), torch.tensor([1, 2, 3, 4], device=device)
    weights = torch.where(ours.ids < 0, torch.nan, ours.weights)
    classify(config, logits, None, ours, Topk(weights.flip(1), ours.ids.flip(1)), counts)
    assert counts.tolist() == [302, 2, 3, 4]
    with pytest.raises(ValueError, match="weights and ids must have our shape"):
        classify(config, logits, None, ours, Topk(weights[:1], ours.ids[:1]), counts)


@pytest.mark.parametrize(
    ("own", "kind"),
    [([1, 1.002, 0], "rounded"), ([1.002, 1, 0], "equal"), ([1, 1, 0.1], "different")],
)
def test_a_gates_rounding_explains_only_small_differences(device, own, kind):
    config, counts = (
        moeroute.RouterConfig(num_experts=3, topk=1),
        torch.zeros(4, device=device).long(),
    )
    logits, own = (torch.tensor([each], device=device) for each in ([1.0, 1, 0], own))
    theirs, from_own = (moeroute.local().route(config, each) for each in (logits, own))
    theirs = Topk(theirs.weights, theirs.ids)
    classify(config, logits, None, theirs, theirs, counts, own, from_own.ids)
    assert counts.tolist() == [each == kind for each in KINDS]
