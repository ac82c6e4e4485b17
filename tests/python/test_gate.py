"""The gate, on every way in from Python."""

import ml_dtypes
import numpy as np
import pytest
import torch

import moeroute
from moeroute import ops

CONFIG = moeroute.RouterConfig(num_experts=24, topk=3, scoring_func="sigmoid")
NAMES = ("weights", "ids", "sorted_token_ids", "experts_ids", "num_tokens_post_pad")


@pytest.fixture
def layer(device):
    """Hidden states with gaps between their rows, a gate's weight and its bias."""
    torch.manual_seed(0)
    with torch.device(device):
        weight = torch.nn.Parameter(torch.randn(24, 200).bfloat16() / 16)
        return torch.randn(9, 208).bfloat16()[:, :200], weight, torch.randn(24)


def lists(routes):
    return [getattr(routes, name).tolist() for name in NAMES]


def from_logits(*layer):
    return lists(moeroute.local().route(CONFIG, ops.gate(*layer), block_size=4))


def test_logits_are_float32_and_close_to_float64(router, layer):
    states, weight, bias = layer
    out = bias.new_empty(9, 24)
    assert router.gate(states, weight, out=out) is out
    expected = states.double() @ weight.double().T
    torch.testing.assert_close(out, expected.float())
    torch.testing.assert_close(router.gate(*layer), (expected + bias).float())


def test_numpy_arrays(router):
    states = np.float32([[1, 2, 3]]).astype(ml_dtypes.bfloat16)
    logits = router.gate(states, np.float32([[1, 0, 0], [0.5, 0.25, 2**-20]]), np.float16([4, 0]))
    assert (logits.dtype, logits.tolist()) == (np.float32, [[5, 1 + 3 * 2**-20]])


def test_a_route_and_the_op_start_from_hidden_states(router, layer):
    gate = dict(zip(("hidden_states", "gate_weight", "gate_bias"), layer, strict=True))
    # A server's logits have the bits of its own device.
    wanted = moeroute.local().route(CONFIG, router.gate(*layer), block_size=4)
    assert lists(router.route(CONFIG, **gate, block_size=4)) == lists(wanted)
    options = {**gate, "topk": 3, "scoring_func": "sigmoid", "block_size": 4}
    assert [each.tolist() for each in ops.route(**options)] == from_logits(*layer)
    detached = {**options, "gate_weight": layer[1].detach()}
    assert set(torch.library.opcheck(ops.route, (), detached).values()) == {"SUCCESS"}


def test_a_plan_keeps_its_weight_until_it_is_updated(router, layer):
    states, weight, bias = layer
    plan = router.plan(CONFIG, gate_weight=weight, gate_bias=bias, block_size=4)
    before = from_logits(*layer)
    weight.data.neg_()
    assert lists(plan.route(hidden_states=states)) == before
    plan.update(gate_weight=weight)
    assert lists(plan.route(hidden_states=states)) == from_logits(*layer) != before


def test_a_plan_with_float32_weights_takes_the_dtype_that_it_is_told(layer):
    states, weight = layer[0], layer[1].float()
    plan = moeroute.local().plan(CONFIG, gate_weight=weight, block_size=4, dtype="bfloat16")
    assert lists(plan.route(hidden_states=states)) == from_logits(states, weight)
    with pytest.raises(ValueError, match=r"hidden_states must have the plan's dtype .*bfloat16"):
        plan.route(hidden_states=states.float())


def test_a_lane_and_an_exchange(server, layer):
    states, weight, _ = layer
    options = {"max_tokens": 9, "device": states.device, "timeout_ms": 10_000}
    with moeroute.connect(server.unix) as router:
        plan = router.plan(CONFIG, gate_weight=weight, block_size=4)
        with router.lane([plan], **options) as lane:
            routes = lane.route(plan, hidden_states=states)
            assert isinstance(routes.ids, torch.Tensor)
            assert lists(routes) == from_logits(states, weight)
        with (
            router.lane([plan], **options, sources=1, hidden_size=200) as lane,
            router.join(lane.ticket(0)) as source,
        ):
            source.submit(hidden_states=states, step=1)
            lane.expect(plan, [9], step=1)
            routes = lane.wait()
            assert lists(routes) == from_logits(states, weight)
            lane.reply(routes.hidden_states)
            assert torch.equal(source.receive(), states)
            assert lane.stats().fallbacks == 0


def test_a_compiled_gate_serves_every_batch_size(layer):
    def routes(states, weight):
        return ops.gate(states, weight), *ops.route(
            hidden_states=states, gate_weight=weight, topk=3
        )

    torch.compiler.reset()
    compiled = torch.compile(routes, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (9, 4):
        arguments = layer[0][:rows], layer[1].detach()
        assert all(map(torch.equal, compiled(*arguments), routes(*arguments)))


@pytest.mark.usefixtures("gpu")
def test_graphs_of_the_op_share_the_memory_for_their_logits():
    states, weight = torch.randn(4096, 64, device="cuda"), torch.randn(1024, 64, device="cuda")
    expected = ops.route(ops.gate(states, weight), topk=2)[1]
    pool, graphs, free = torch.cuda.graph_pool_handle(), [], []
    for _ in range(40):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool):
            ids = ops.route(hidden_states=states, gate_weight=weight, topk=2)[1]
        free.append(torch.cuda.mem_get_info()[0])
    graphs[-1].replay()
    assert torch.equal(ids, expected)
    assert free[0] - free[-1] < 10 * 4096 * 1024 * 4


def test_a_transposed_or_missing_weight_is_named(router, layer):
    states, weight, _ = layer
    with pytest.raises(ValueError, match=r"gate_weight must be \[experts, hidden\].*\[200, 24\]"):
        router.gate(states, weight.T)
    with pytest.raises(ValueError, match="hidden_states must not be given without gate_weight"):
        router.route(CONFIG, hidden_states=states)
    with pytest.raises(RuntimeError, match="hidden_states must not be given without gate_weight"):
        ops.route(hidden_states=states, topk=3)
