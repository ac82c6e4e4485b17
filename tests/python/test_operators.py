"""Each method passes its arguments on, and names its outputs, as the docs' examples say."""

import numpy as np
import pytest
import torch

import moeroute


@pytest.fixture
def array(device):
    return lambda values: torch.tensor(
        values, device=device, dtype=torch.int32 if np.asarray(values).dtype.kind == "i" else None
    )


def expect(result, **expected):
    for name, values in expected.items():
        np.testing.assert_allclose(
            getattr(result, name).cpu().numpy(), values, atol=1e-6, err_msg=name
        )


X = [[2, -2, 1, 1, 0, 0.5, -1, 1.5]]
BIAS = [0, 0, 0, 0, 0.5, 0, 0, 0]
GROUPS = {
    "num_expert_group": 4,
    "topk_group": 2,
    "topk": 3,
    "scoring_func": "sigmoid",
    "renormalize": True,
    "routed_scaling_factor": 2.5,
}
WEIGHTS = [0.637067, 0.931467, 0.931467]


def test_grouped_topk(router, array):
    expect(router.grouped_topk(array(X), array(BIAS), **GROUPS), ids=[[4, 2, 3]], weights=[WEIGHTS])


def test_topk_sigmoid(router, array):
    logits = array([[0, 1, -1, 2], [1, 1, 1, 1.0]])
    result = router.topk_sigmoid(
        logits,
        array([0, 0, 0.75, 0]),
        array([False, True]),
        topk=2,
        renormalize=True,
        routed_scaling_factor=2,
    )
    expect(
        result,
        ids=[[2, 3], [-1, -1]],
        weights=[[0.467831, 1.532169], [1, 1]],
        token_expert_indices=[[0, 2], [1, 3]],
    )


def test_topk_softmax(router, array):
    result = router.topk_softmax(
        array([[1, 3, 2, 3.0]] * 2), topk=2, ids_dtype=torch.int64, live_rows=array([1])
    )
    expect(result, ids=[[1, 3], [-1, -1]], weights=[[0.399486, 0.399486], [0, 0]])
    assert result.ids.dtype == torch.int64


def test_deepseek_v4(router, array):
    logits, options = array([[0, 2, -1, 1.0]]), {"renormalize": True, "routed_scaling_factor": 1.5}
    expect(
        router.topk_sqrt_softplus(logits, array([0, 0, 1.0, 0]), topk=2, **options),
        ids=[[2, 1]],
        weights=[[0.416009, 1.083991]],
    )
    expect(
        router.topk_hash(logits, array([1]), array([[1, 2], [0, 3]]), **options),
        ids=[[0, 3]],
        weights=[[0.631192, 0.868809]],
    )


def test_align_block_size(router, array):
    result = router.align_block_size(
        array([[2, 0], [2, 3], [-1, 2]]),
        array([-1, -1, 1, 0]),
        num_experts=4,
        block_size=2,
        map_after=True,
    )
    expect(
        result,
        sorted_token_ids=[1, 6, 0, 2, 5, 6, 3, 6, 6, 6],
        experts_ids=[-1, 1, 1, 0, -1],
        num_tokens_post_pad=[8],
    )


@pytest.mark.parametrize("experts", [8, 160, 256, 896])
def test_balanced_walks_the_permutation_that_torch_draws(router, array, experts):
    cycle = torch.randperm(experts, generator=torch.Generator().manual_seed(1024))
    ids = (cycle[torch.arange(600) % experts] + 3 * experts // 4) % experts
    result = router.balanced(
        num_tokens=100, num_experts=experts, topk=6, ep_size=4, ep_rank=3, like=array([0])
    )
    expect(result, ids=ids.view(100, 6), weights=np.full((100, 6), 1 / 6))
    assert result.ids.device == array([0]).device


def test_placement(router, array):
    mapped = router.map_experts(
        array([[0, 2], [0, 2], [0, 1], [-1, 2]]),
        array([[0, 4, 5], [1, -1, -1], [2, 6, -1], [3, -1, -1]]),
        array([3, 1, 2, 1]),
        num_physical_experts=7,
    )
    expect(mapped, ids=[[0, 2], [0, 6], [5, 1], [-1, 6]], load=[2, 1, 1, 0, 0, 1, 2])
    shared = router.append_shared_experts(
        array([WEIGHTS]),
        array([[4, 2, 3]]),
        num_experts=8,
        shared_per_rank=True,
        ep_size=2,
        ep_rank=1,
    )
    expect(shared, ids=[[5, 2, 3, 9]], weights=[[*WEIGHTS, 1]])


def test_dispatch(router, array):
    layout = router.dispatch_layout(array([[0, 1], [1, 2], [-1, 3]]), num_experts=4, ep_size=2)
    expect(
        layout,
        num_tokens_per_rank=[2, 2],
        num_tokens_per_expert=[1, 2, 1, 1],
        is_token_in_rank=[[1, 0], [1, 1], [0, 1]],
    )
    assert layout.num_tokens_per_rdma_rank is None
    plan = router.dispatch_plan(
        array([[3, 0], [1, 3]]), array([[0.6, 0.4], [0.7, 0.3]]), ffn_size=2, expert_per_rank=2
    )
    expect(
        plan,
        counts=[1, 1, 0, 2],
        routed_per_rank=[2, 2],
        segment_start=[0, 2],
        expand_idx=[0, 1, 0, 1],
        weights=[0.4, 0.7, 0.6, 0.3],
    )


def test_route_and_plan(router, array):
    config = moeroute.RouterConfig(num_experts=8, **GROUPS)
    stages = {"block_size": 2, "num_shared_experts": 1, "record_load": True}
    plan = router.plan(config, array(BIAS), **stages)
    for routes in (router.route(config, array(X), array(BIAS), **stages), plan.route(array(X))):
        expect(
            routes,
            ids=[[4, 2, 3, 8]],
            weights=[[*WEIGHTS, 1]],
            sorted_token_ids=[1, 4, 2, 4, 0, 4, 3, 4],
            experts_ids=[2, 3, 4, 8],
            load=[0, 0, 1, 1, 1, 0, 0, 0],
        )
        assert routes.counts is None
    plan.update(bias=array([9.0, 8, 7, 0, 0, 0, 0, 0]))
    expect(plan.route(array(X * 2)), ids=[[0, 1, 2, 8]] * 2)
    with pytest.raises(ValueError, match="logits must have the plan's dtype"):
        plan.route(array(X).half())


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [("uint8", [255, 3], [255, 3]), ("uint16", [255, 256], [255, -1]), ("int16", [-1, 3], [-1, 3])],
)
def test_replay_ids_may_be_as_narrow_as_the_engines_return_them(router, dtype, given, expected):
    config, ids = moeroute.RouterConfig(num_experts=256, topk=2), np.array([given], dtype)
    assert router.route(config, np.zeros((1, 256), np.float32), replay_ids=ids).ids.tolist() == [
        expected
    ]
