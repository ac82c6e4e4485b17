"""What the engines' plugins share, driven by an engine of a few lines."""

import json
import logging

import numpy as np
import pytest
import torch

import moeroute
from moeroute import _native, ops
from moeroute._engine import placements, settings
from moeroute._engine.layer import Layer
from moeroute._engine.load import Load
from moeroute._engine.modes import layer_for
from moeroute._engine.spec import Engine, Gate, LayerSpec, Sizes
from moeroute._engine.step import Blocks, Request, Routed, Step
from moeroute._files.models import Model

CONFIG = moeroute.RouterConfig(num_experts=16, topk=2, scoring_func="sigmoid")
ENGINE = Engine("Toy", logging.getLogger("toy"), lambda: 0)
BLOCKS = Blocks(4, 16, None, False)


class Block(LayerSpec):
    """A MoE block as an engine would have it, and its own adapter."""

    def __init__(self, device, mode, number=0, config=CONFIG, **options):
        super().__init__(ENGINE, f"layers.{number}", number, 1, Sizes(16, 2, 4, 64))
        self.weight, self.correction = (
            torch.randn(16, 32, device=device),
            torch.zeros(16, device=device),
        )
        self.rules = config
        self.layer = layer_for(self, settings.Settings(mode, **options))

    def read_config(self):
        return self.rules

    def gate(self):
        return Gate(self.weight)

    def bias(self):
        return self.correction

    def own_routes(self, hidden):
        options = {"hidden_states": hidden, "gate_weight": self.weight, "block_size": BLOCKS.size}
        return moeroute.local().route(CONFIG, bias=self.correction, **options)

    def forward(self, hidden, step=None, change_ids=lambda ids: None):
        step, own = step or Step(), self.own_routes(hidden)
        logits = self.layer.gate(step, hidden)
        if logits is None:
            logits = moeroute.local().gate(hidden, self.weight)
        _, ids = self.layer.topk(step, logits, {}, lambda: (own.weights, own.ids))
        change_ids(ids)
        alignment = self.layer.align(step, ids, BLOCKS, lambda: Step().align(ids, BLOCKS))
        self.layer.record_load(step)
        self.layer.finish(step)
        return ids, alignment


@pytest.fixture(autouse=True)
def _no_layers():
    Layer.by_name.clear()


@pytest.fixture
def hidden(device):
    return torch.randn(5, 32, device=device)


def test_local_mode_makes_one_call_once_it_knows_the_block_size(device, hidden, monkeypatch):
    block, calls = Block(device, "local"), []
    for name in ("gate", "_inference_route", "_align_into"):
        real = getattr(ops, name)
        monkeypatch.setattr(
            ops,
            name,
            lambda *given, name=name, real=real, **named: (
                calls.append(name) or real(*given, **named)
            ),
        )
    for _ in range(2):
        ids, (sorted_ids, *_) = block.forward(hidden)
        assert torch.equal(ids, block.own_routes(hidden).ids)
        assert torch.equal(sorted_ids, block.own_routes(hidden).sorted_token_ids)
    assert calls == ["_inference_route", "_align_into", "_inference_route"]
    assert block.layer.report() == {
        "taken": ["gate", "topk", "alignment"],
        "left": {"combine": "no step has reached it"},
    }


def test_ids_that_change_after_the_topk_are_aligned_again(device, hidden):
    block = Block(device, "local")
    block.forward(hidden)
    _, (_, experts, _) = block.forward(hidden, change_ids=lambda ids: ids.fill_(7))
    assert set(experts.tolist()) == {7, -1}


def test_routes_that_came_with_the_tokens_are_used(device, hidden):
    block = Block(device, "local")
    given = block.own_routes(-hidden)

    ids, used = block.forward(hidden, Step(Routed(vars(given), Request(BLOCKS))))
    assert ids is given.ids
    assert used.sorted_token_ids is given.sorted_token_ids


def test_what_is_left_is_reported_and_logged_once(device, hidden, caplog):
    blocks = [Block(device, "local", number, "its router is its own") for number in range(2)]
    for block in blocks:
        block.weight = block.weight.T.contiguous().T
        assert torch.equal(block.forward(hidden)[0], block.own_routes(hidden).ids)
        report = block.layer.report()
        assert report["not_served"] == report["left"]["topk"] == "its router is its own"
        assert "not laid out in rows" in report["left"]["gate"]
    assert [each.getMessage().split(":")[0] for each in caplog.records] == [
        f"moeroute leaves the {stage} of layers.0, and of layers like it, to Toy"
        for stage in ("gate", "topk")
    ]


def test_a_router_beyond_a_limit_is_left():
    too_many = moeroute.RouterConfig(num_experts=5000, topk=2)
    assert "got 5000" in Block("cpu", "local", config=too_many).why_unsupported


def test_shadow_mode_counts_tokens(device, hidden):
    block = Block(device, "shadow")
    block.forward(hidden)
    report = block.layer.report()
    assert [report[each] for each in ("equal", "tied", "rounded", "different")] == [5, 0, 0, 0]
    assert report["calls"] == {"alignment": {"equal": 1, "different": 0}}


def test_lane_mode_shares_a_lane_and_follows_a_reload(device, hidden, server):
    blocks = [
        Block(device, "lane", number, server=server.unix, timeout_ms=10_000) for number in range(2)
    ]
    for favourite in (3, 9):
        for block in blocks:
            block.correction.zero_()[favourite] = 9
        for block in blocks:
            assert block.forward(hidden)[0][:, 0].tolist() == [favourite] * 5
    assert blocks[1].layer.report() == {"lanes": {"served": 4, "fallbacks": 0}}


def test_a_placement_is_planned_or_read(tmp_path, monkeypatch):
    load = torch.tensor([[90.0, 1, 1, 1]])
    assert placements.plan(load, 6, 1, 1, 2, None, ENGINE.log)[0].tolist().count(0) > 1
    np.save(tmp_path / "p.npy", [[3, 2, 1, 0, 1, 1]])
    monkeypatch.setenv("MOEROUTE_EPLB_PLACEMENT", str(tmp_path / "p.npy"))
    assert placements.saved_for([1], 4, 6, 2, lambda: Model(4, 1, 2, 0, [1])).tolist() == [
        [3, 2, 1, 0, 1, 1]
    ]


def test_settings_are_named_after_the_engine(monkeypatch):
    assert settings.read("MOEROUTE_TOY") is None
    monkeypatch.setenv("MOEROUTE_TOY", "lane")
    monkeypatch.setenv("MOEROUTE_TOY_LANE_TOKENS", "0")
    with pytest.raises(ValueError, match="MOEROUTE_TOY_LANE_TOKENS must be between 1 and 65536"):
        settings.read("MOEROUTE_TOY")


@pytest.mark.parametrize("mode", ["local", "shadow", "counting"])
def test_only_the_tokens_of_real_steps_are_load(device, mode, tmp_path, monkeypatch):
    address = f"unix:{tmp_path}/s"
    load = Load(address, "toy", ENGINE.log)
    monkeypatch.setattr(Load, "current", load)
    blocks, hidden = (
        [Block(device, mode, number) for number in (2, 5)],
        torch.randn(8, 32, device=device),
    )

    def run():
        return [each.forward(hidden, Step(first_token=0))[0] for each in blocks]

    run()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ids = run()
    expected = torch.zeros(2, 16, dtype=torch.int64)
    for tokens in (8, 0, 3):
        hidden.normal_()
        with load.step(tokens):
            ids = (graph.replay() or ids) if device == "cuda" else run()
        expected += torch.stack(
            [each[:tokens].flatten().cpu().bincount(minlength=16) for each in ids]
        )
        load.report()  # No server takes it yet.
    with moeroute.serve(address):
        load.report()
        load.report()
        layers = json.loads(_native.activity(address, ["", "", ""]))["layers"]
    assert [(each["model"], each["layer"]) for each in layers] == [("toy", 2), ("toy", 5)]
    assert [each["load"] for each in layers] == expected.tolist()
    assert [each["recent_rank_load"] for each in layers] == expected.view(2, 4, 4).sum(2).tolist()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_are_counted_as_their_experts_and_ranks(device, dtype):
    ids = torch.randint(-1, 12, (3, 5000), dtype=dtype)[:, :4500]
    experts = torch.randint(-1, 6, (3, 10))
    tables = [torch.ones(3, size, dtype=torch.int64, device=device) for size in (6, 3)]
    _native.add_to_histogram(ids.to(device), *tables, experts.to(device))
    for row, own, by_expert, by_rank in zip(ids.long(), experts, *tables, strict=True):
        slots = row[(row >= 0) & (row < 10)]
        slots = slots[own[slots] >= 0]
        assert (by_expert - 1).tolist() == own[slots].bincount(minlength=6).tolist()
        ranks = torch.tensor([0] * 4 + [1] * 3 + [2] * 3)[slots]
        assert (by_rank - 1).tolist() == ranks.bincount(minlength=3).tolist()
