"""moeroute.ops, moeroute.vllm_ops and moeroute.afd."""

import pytest
import torch

import moeroute
from moeroute import afd, ops, vllm_ops

GROUPS = {"num_expert_group": 4, "topk_group": 2, "topk": 3}
NAMES = [name for name in ops.__all__ if name not in ("balanced", "route")]


def arguments_of(name, device, rows=5):
    """Those of both the op and the router's method."""
    torch.manual_seed(rows)
    with torch.device(device):
        logits, bias = torch.randn(rows, 16, dtype=torch.bfloat16), torch.randn(16)
        ids, weights = torch.randint(-1, 16, (rows, 3)), torch.rand(rows, 3)
        flat = (logits, bias, torch.arange(rows) == 1), {"topk": 3, "renormalize": True}
        return {
            "grouped_topk": (
                (logits, bias),
                {**GROUPS, "scoring_func": "sigmoid", "routed_scaling_factor": 2.5},
            ),
            "gate": ((logits.sign(), torch.randn(4, 16).sign(), bias[:4]), {}),
            "topk_sigmoid": flat,
            "topk_softmax": flat,
            "topk_sqrt_softplus": flat,
            "topk_hash": ((logits, torch.arange(rows), torch.randint(0, 16, (9, 2))), {}),
            "map_experts": (
                (ids, torch.arange(32).view(16, 2), torch.full((16,), 2)),
                {"num_physical_experts": 32},
            ),
            "append_shared_experts": ((weights, ids), {"num_experts": 16, "shared_weight": 0.5}),
            "dispatch_layout": ((ids,), {"num_experts": 16, "ep_size": 16 if rows % 2 else 4}),
            "dispatch_plan": ((ids, weights), {"ffn_size": 4, "expert_per_rank": 4}),
            "align_block_size": ((ids,), {"num_experts": 16, "block_size": 4}),
            "quantize": ((logits,), {"group_size": 8}),
            "permute": ((logits, ids), {"num_experts": 16, "block_size": 4}),
            "combine": ((logits, weights, ids), {"scale": 2.5}),
            "balanced": ((logits,), {"num_experts": 16, "topk": 3, "ep_size": 2}),
            "route": (
                (logits, bias),
                {**GROUPS, "scoring_func": "sigmoid", "block_size": 4 * (rows % 2)},
            ),
        }[name]


def lists(tensors):
    return [[] if tensor is None else tensor.tolist() for tensor in tensors]


def cpu(tensors):
    return [tensor.cpu() for tensor in tensors]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rows", [0, 5])
def test_an_op_is_the_routers_operator(name, rows, device):
    tensors, options = arguments_of(name, device, rows)
    expected = getattr(moeroute.local(), name)(*cpu(tensors), **options)
    assert lists(getattr(ops, name)(*tensors, **options)) == lists(expected)


def test_balanced_and_route(device):
    (logits,), options = arguments_of("balanced", device)
    assert lists(ops.balanced(logits, **options)) == lists(
        moeroute.local().balanced(num_tokens=5, **options)
    )
    tensors, options = arguments_of("route", device)
    config = moeroute.RouterConfig(num_experts=16, scoring_func="sigmoid", **GROUPS)
    expected = moeroute.local().route(config, *cpu(tensors), block_size=4)
    assert lists(ops.route(*tensors, **options)) == lists(vars(expected).values())[:5]


@pytest.mark.parametrize("name", ops.__all__)
@pytest.mark.parametrize("rows", [5, 8])
def test_opcheck(name, rows, device):
    assert set(
        torch.library.opcheck(getattr(ops, name), *arguments_of(name, device, rows)).values()
    ) == {"SUCCESS"}


def vllm_layer(logits, bias):
    weights = logits.new_empty((len(logits), 3), dtype=torch.float32)
    ids, indices = (
        torch.empty_like(weights, dtype=torch.int64),
        torch.empty_like(weights, dtype=torch.int32),
    )
    vllm_ops.topk_sigmoid(weights, ids, indices, logits, True, bias, 2.5)
    aligned = [
        indices.new_empty(size)
        for size in (ids.numel() + 16 * 3, (ids.numel() + 16 * 3 + 3) // 4, 1)
    ]
    vllm_ops.moe_align_block_size(ids, 16, 4, *aligned)
    return (
        weights,
        ids,
        indices,
        *aligned,
        *vllm_ops.grouped_topk(logits, 4, 2, 3, True, 2.5, bias, 1),
    )


def test_vllms_argument_order(device):
    (logits, bias), options = arguments_of("grouped_topk", device, 8)
    flat = ops.topk_sigmoid(logits, bias, topk=3, renormalize=True, routed_scaling_factor=2.5)
    aligned = ops.align_block_size(flat[1], num_experts=16, block_size=4)
    grouped = ops.grouped_topk(logits, bias, renormalize=True, **options)
    outputs = vllm_layer(logits, bias)
    assert lists(outputs) == lists((*flat, *aligned, *grouped))
    torch.library.opcheck(vllm_ops.topk_softmax, (*outputs[:3], logits))
    torch.library.opcheck(vllm_ops.topk_sigmoid, (*outputs[:3], logits, True, bias))
    torch.library.opcheck(vllm_ops.moe_align_block_size, (outputs[1], 16, 4, *outputs[3:6]))
    torch.library.opcheck(vllm_ops.grouped_topk, (logits, 4, 2, 3, True, 2.5, bias, 1))
    vllm_ops.topk_softmax(*outputs[:3], logits)
    assert lists(outputs[:3]) == lists(ops.topk_softmax(logits, topk=3))


def test_vllms_scatter_idx(device):
    ids, expert_map = (
        torch.tensor(each, dtype=torch.int32, device=device)
        for each in ([[2, 0], [-1, 3]], [-1, -1, 1, 0])
    )
    *aligned, scatter_idx = (ids.new_empty(size) for size in (8, 4, 1, (4, 1)))
    vllm_ops.moe_align_block_size(ids, 4, 2, *aligned, None, scatter_idx)
    assert scatter_idx.tolist() == [[0], [1], [-1], [3]]
    vllm_ops.moe_align_block_size(ids, 4, 2, *aligned, expert_map, scatter_idx)
    assert scatter_idx.tolist() == [[0], [-1], [-1], [3]]
    with pytest.raises(RuntimeError, match="scatter_idx must be int32, with an element for each"):
        vllm_ops.moe_align_block_size(ids, 4, 2, *aligned, None, scatter_idx[1:])


def test_vllms_padding_rows_have_no_weight(device):
    (logits, bias, padding), _ = arguments_of("topk_sigmoid", device)
    flat = ops.topk_sigmoid(logits, topk=3)
    vllm_ops.topk_sigmoid(*flat, logits, True, bias, 2.5, padding)
    for weights, ids, *_ in (
        flat,
        vllm_ops.grouped_topk(logits, 4, 2, 3, True, 1, bias, 1, padding),
    ):
        assert torch.equal(weights == 0, padding[:, None].expand(-1, 3))
        assert torch.equal(ids == -1, weights == 0)


@pytest.mark.parametrize(
    ("renormalize", "weights"),
    [(True, [[1, 1, 0], [1 / 3] * 3]), (False, [[1, 1, 0], [0] * 3])],
)
def test_vllms_one_group_fills_up_with_logits_that_are_not_finite(renormalize, weights, device):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[inf, nan, 0, -inf, 0], [nan, inf, nan, -inf, nan]], device=device)
    bias = torch.tensor([9.0, 9, -2, 9, -1], device=device)
    routes = vllm_ops.grouped_topk(logits, 1, 1, 3, renormalize, 2, bias, 1)
    assert routes[1].tolist() == [[4, 2, 0], [0, 1, 2]]
    torch.testing.assert_close(routes[0].cpu(), torch.tensor(weights).float())


def whole_layer(logits, bias):
    routes = ops.route(logits, bias, **GROUPS, scoring_func="sigmoid", block_size=4)
    return (
        *routes,
        *vllm_layer(logits, bias),
        *afd.plan_dispatch(routes[1], routes[0], ffn_size=2, expert_per_rank=8),
    )


def test_one_full_graph_serves_every_batch_size(device):
    torch.compiler.reset()
    compiled = torch.compile(
        whole_layer,
        fullgraph=True,
        dynamic=True,
        backend="inductor" if device == "cuda" else "aot_eager",
    )
    for rows in (5, 2, 9):
        tensors, _ = arguments_of("route", device, rows)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            assert lists(compiled(*tensors)) == lists(whole_layer(*tensors))


@pytest.mark.usefixtures("gpu")
def test_capture():
    tensors, _ = arguments_of("route", "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = whole_layer(*tensors)
    tensors[0].normal_()
    graph.replay()
    assert lists(outputs) == lists(whole_layer(*cpu(tensors)))


def test_any_layout_is_read(device):
    wide = torch.randn(6, 6, device=device)
    for logits in (wide.T, wide[:, 1:4], wide[:, ::2], wide[0].expand(3, 6)):
        assert lists(ops.topk_softmax(logits, topk=2)) == lists(
            ops.topk_softmax(logits.contiguous(), topk=2)
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.topk_softmax(x, topk=9), "topk must be between 1 and .*, got 9"),
        (
            lambda x: ops.topk_softmax(x[None], topk=1),
            "gating_output must have 1 or 2 dimensions, got 3",
        ),
        (
            lambda x: ops.topk_softmax(x.double(), x[0], topk=1),
            "gating_output.dtype must be one of",
        ),
        (
            lambda x: ops.route(x, topk=1, scoring_func="relu"),
            'scoring_func must be one of .*, got "relu"',
        ),
        (lambda x: vllm_ops.grouped_topk(x, 2, 1, 1, True, 1.0, None, 7), "scoring_func must be"),
        (
            lambda x: vllm_ops.topk_softmax(x.T, x.int(), x.int(), x),
            "out.weights must be contiguous",
        ),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.zeros(4, 4))


def test_plan_dispatch_has_the_plugins_values_and_dtypes(device):
    ids = torch.tensor([[3, 0], [-1, 3], [1, 0]], device=device)
    weights = torch.arange(6, device=device).view(3, 2).half()
    plan = afd.plan_dispatch(ids, weights, ffn_size=2, expert_per_rank=2, expert_bounds_probe=None)
    assert lists(plan) == [[2, 1, 0, 2], [3, 2], [1, 4], [1, 0, 2, 2, 0, 1], [2, 1, 5, 4, 0, 3]]
    assert [tensor.dtype for tensor in plan] == [*[torch.int64] * 3, torch.int32, torch.float32]
