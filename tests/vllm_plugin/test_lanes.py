"""Lane mode goes on whatever the server does."""

import contextlib
import json
import socket
import time

import pytest
import torch

import moeroute
from moeroute import _native, vllm_plugin
from moeroute._engine import lane_mode
from moeroute._engine.load import Load
from moeroute._engine.spec import Engine

GROUPS = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 3}
NONE = {"served": 0, "fallbacks": 0}


def step(model, layer, dtype=torch.float32):
    """Checks a flat layer's experts, and gives its report."""
    logits = torch.rand(5, 64).argsort().to(dtype) / 16
    assert torch.equal(model.run(layer, logits)[1].long(), logits.topk(4).indices.sort().values)
    return vllm_plugin.report()[layer.layer_name]


def step_until_open(model, layer):
    deadline = time.monotonic() + 120
    while "why_local" in (entry := step(model, layer)):
        assert time.monotonic() < deadline, entry
        time.sleep(0.05)
    return entry


def test_an_absent_server_is_used_once_it_is_there(model, lane_address, warnings):
    lanes = model("lane")
    layer = lanes.layer()
    for _ in range(3):
        entry = step(lanes, layer)
    vllm_plugin.refresh()
    assert entry["lanes"] == NONE
    assert lane_address.removeprefix("unix:") in entry["why_local"]
    assert len(warnings()) == 1
    with moeroute.serve(lane_address):
        assert step_until_open(lanes, layer) == {"lanes": {"served": 1, "fallbacks": 0}}


def test_no_step_waits_for_a_server_that_does_not_answer(model, lane_address, monkeypatch):
    monkeypatch.setattr(lane_mode, "_CALL_SECONDS", 600)
    monkeypatch.setattr(lane_mode, "_FIRST_WAIT_SECONDS", 0.01)
    lanes = model("lane")
    layer = lanes.layer()
    with contextlib.closing(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) as silent:
        silent.bind(f"{lane_address.removeprefix('unix:')}.session")
        silent.listen()
        for _ in range(3):
            assert step(lanes, layer) == {"lanes": NONE, "why_local": "the server has not answered"}


def test_a_server_that_goes_stops_neither_steps_nor_reloads(model, lane_address):
    lanes, bias = model("lane"), torch.nn.Parameter(torch.zeros(64))
    layer = lanes.layer(scoring_func="sigmoid", e_score_correction_bias=bias)
    with moeroute.serve(lane_address):
        step(lanes, layer)
    bias.data[:4] = 9
    assert lanes.run(layer, torch.randn(1, 64))[1].tolist() == [[0, 1, 2, 3]]
    assert vllm_plugin.report()[layer.layer_name] == {"lanes": {"served": 1, "fallbacks": 1}}


@pytest.mark.usefixtures("lane_server")
def test_nothing_connects_while_the_host_may_not_wait(model, monkeypatch):
    lanes = model("lane")
    layer = lanes.layer()
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "can_wait", lambda self, logits: False)
        patch.setattr(lane_mode, "connect", None)
        assert step(lanes, layer) == {"lanes": NONE, "why_local": "no eager step has run"}
    assert step(lanes, layer) == {"lanes": {"served": 1, "fallbacks": 0}}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and this machine has none")
def test_a_graph_that_was_captured_without_the_server_goes_on(model, lane_address):
    lanes, logits = model("lane"), torch.randn(5, 64)
    layer = lanes.layer()
    step(lanes, layer)
    with moeroute.serve(lane_address):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            _, ids = lanes.run(layer, logits)
        assert vllm_plugin.report()[layer.layer_name]["lanes"] == NONE
        step_until_open(lanes, layer)
        logits.normal_()
        graph.replay()
        assert torch.equal(ids.long(), logits.topk(4).indices.sort().values)


@pytest.mark.usefixtures("lane_server")
@pytest.mark.parametrize(
    "options",
    [
        {**GROUPS, "num_expert_group": 7},
        {**GROUPS, "top_k": 40, "topk_group": 8},
        {"custom_routing_function": print},
    ],
    ids=["uneven groups", "over a limit", "custom"],
)
def test_a_layer_that_is_vllms_leaves_the_others_their_lane(model, options):
    lanes = model("lane")
    first, odd, last = lanes.layer(), lanes.layer(**options), lanes.layer()
    step(lanes, first)
    assert step(lanes, last) == {"lanes": {"served": 2, "fallbacks": 0}}
    assert "lanes" not in vllm_plugin.report()[odd.layer_name]


@pytest.mark.usefixtures("lane_server")
def test_a_layer_whose_plan_is_refused_is_routed_locally(model, warnings):
    lanes, table = model("lane"), torch.tensor([[0, 1, 2, 3], [4, 5, 6, 64]], dtype=torch.int32)
    odd, last = lanes.layer(scoring_func="sqrtsoftplus", hash_indices_table=table), lanes.layer()
    lanes.run(last, torch.randn(1, 64))
    assert step(lanes, last) == {"lanes": {"served": 2, "fallbacks": 0}}
    assert "its plan was refused: tid2eid" in vllm_plugin.report()[odd.layer_name]["why_local"]
    assert len(warnings()) == 1
    table[1, 3] = 7
    _, ids = lanes.run(odd, torch.randn(1, 64), input_ids=torch.tensor([1]))
    assert ids.tolist() == [[4, 5, 6, 7]]


@pytest.mark.usefixtures("lane_server")
def test_the_report_counts_the_lanes_of_every_dtype(model):
    lanes = model("lane")
    layer = lanes.layer()
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        entry = step(lanes, layer, dtype)
    assert entry == {"lanes": {"served": 3, "fallbacks": 0}}


@pytest.mark.parametrize(
    ("name", "value", "rule"),
    [
        ("MOEROUTE_VLLM_SERVER", "localhost:50051", "unix:PATH, got 'localhost:50051'"),
        ("MOEROUTE_VLLM_LANE_TOKENS", "0", "between 1 and 65536, got 0"),
        ("MOEROUTE_VLLM_LANE_TOKENS", "many", "a whole number, got 'many'"),
        ("MOEROUTE_VLLM_TIMEOUT_MS", "nan", "between 1 and 10000, got nan"),
    ],
)
def test_a_bad_setting_is_refused_at_the_start(model, monkeypatch, name, value, rule):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be {rule}"):
        model("lane")


def test_real_steps_are_counted_once_even_if_too_large_for_the_lane(model, lane_address):
    lanes = model("lane")
    layer = lanes.layer()
    with moeroute.serve(lane_address):
        lanes.run(layer, torch.randn(7, 64))
        chosen = []
        for rows in (500, 5, 129):
            with Load.current.step(rows):
                chosen.append(lanes.run(layer, torch.randn(rows, 64))[1])
        assert step(lanes, layer) == {"lanes": {"served": 3, "fallbacks": 0}}
        Load.current.report()
        (counted,) = json.loads(_native.activity(lane_address, ["", "", ""]))["layers"]
    assert counted["load"] == torch.cat(chosen).flatten().bincount(minlength=64).tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and this machine has none")
@pytest.mark.usefixtures("lane_server")
def test_a_graph_follows_a_reload_of_the_bias_unasked(model):
    lanes, bias, logits = model("lane"), torch.zeros(64), torch.randn(3, 64)
    layer = lanes.layer(scoring_func="sigmoid", e_score_correction_bias=bias, plain=True)
    lanes.run(layer, logits)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, ids = lanes.run(layer, logits)
    bias[8:12] = 9
    graph.replay()
    torch.cuda.synchronize()
    assert ids.tolist() == [[8, 9, 10, 11]] * 3
