"""`moeroute advise`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from command_line import command

import moeroute
from moeroute._files import models

DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 7,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "quantization_config": {"quant_method": "fp8"},
}


def load(seed, tokens=1_000_000):
    """Each layer has an expert that nearly every token takes."""
    random = np.random.default_rng(seed)
    shares = random.lognormal(0, 0.8, (4, 256))
    shares[np.arange(4), random.integers(256, size=4)] = 45
    return random.multinomial(8 * tokens, shares / shares.sum(1, keepdims=True))


@pytest.fixture
def advise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(DEEPSEEK))
    for name, seed in (("a", 0), ("b", 1)):
        np.save(name, load(seed))
    return lambda *flags: command("advise", "--config=config.json", *flags)


def rows_of(result):
    return json.loads(result.stdout)["rows"]


def test_spare_slots_cost_time_at_decode_sizes_and_save_it_on_large_batches(advise):
    result = advise("--load=a.npy", "--ep-size=32,8", "--tokens=256,16384", "--json")
    rows = rows_of(result)
    best = {(row["ep_size"], row["tokens"]): row for row in rows if row["best"]}
    assert sum(row["best"] for row in rows) == len(best) == 4
    assert [best[ranks, 256]["spare"] for ranks in (8, 32)] == [0, 0]
    assert best[32, 16384]["spare"] >= 32
    spare = next(row for row in rows if (row["ep_size"], row["spare"]) == (32, 32))
    assert spare["gibibytes"] == round(4 * 3 * 7168 * 2048 / 2**30, 2)
    assert "Simulating 1 of" in result.stderr


def test_the_time_is_the_slowest_ranks_by_the_given_costs(advise):
    """Every token takes the same eight experts, which lie on one rank until they are placed."""
    np.save("same.npy", np.tile(1000 * (np.arange(256) < 8), (4, 1)) * 10**6)
    rows = rows_of(advise("--load=same.npy", "--tokens=100", "--costs=50,10,0.5", "--json"))
    assert [(row["placed"], row["spare"], row["microseconds"]) for row in rows[:2]] == [
        (False, 0, pytest.approx(50 + 8 * 10 + 800 * 0.5, abs=0.2)),
        (True, 0, pytest.approx(50 + 10 + 100 * 0.5, abs=0.2)),
    ]


def test_noise_is_not_taken_for_a_gain(advise):
    np.save("even.npy", np.random.default_rng(0).poisson(20, (4, 256)))
    found = json.loads(advise("--load=even.npy", "--tokens=65536", "--json").stdout)
    in_order, placed = (row["microseconds"] for row in found["rows"][:2])
    assert placed > 0.97 * in_order
    assert "too little load to tell" in found["warnings"][0]


@pytest.mark.parametrize(("other", "pays"), [("a.npy", False), ("b.npy", True)])
def test_several_loads_tell_whether_rebalancing_pays(advise, other, pays):
    result = advise("--load=a.npy", f"--load={other}", "--ep-size=32", "--tokens=4096", "--json")
    (drift,) = json.loads(result.stdout)["drift"]
    assert (drift["rebalancing_pays"], drift["stale"] > 1.2 * drift["fresh"]) == (pays, pays)


def test_its_commands_can_be_pasted_and_a_files_name_stays_text(advise):
    name = "<b>it's $(a).npy"
    Path("a.npy").rename(name)
    text = advise("--load", name, "--ep-size=32", "--tokens=16384", "--html=advice.html").stdout
    (balance,) = (shlex.split(line) for line in text.splitlines() if "moeroute balance" in line)
    assert command(*balance[1:]).returncode == 0
    rows = json.loads(Path("placement.json").read_text())["physical_to_logical_map"]
    spare = len(rows[0]) - 256
    assert (len(rows), spare > 0) == (7, True)
    assert f"""--eplb-config '{{"num_redundant_experts": {spare}}}'""" in text
    assert f"--ep-num-redundant-experts {spare} --init-expert-location placement.json" in text
    page = Path("advice.html").read_text()
    assert page.count("<svg") == 1
    assert not any(each in page for each in ("<b>", "<script", "src=", "href="))


def test_several_servers_are_added_up(advise, tmp_path):
    config = moeroute.RouterConfig.from_file("config.json")
    logits = np.random.default_rng(0).standard_normal((100, 256), np.float32)
    with moeroute.serve(f"unix:{tmp_path}/1") as one, moeroute.serve(f"unix:{tmp_path}/2") as two:
        for server in (one, two):
            moeroute.connect(server.addresses[0], model="v3").route(config, logits, layer=3)
        text = advise(*(f"--server={each.addresses[0]}" for each in (one, two))).stdout
    assert "is 200 tokens of 'v3' within" in text
    assert "has no routes in 3 of the MoE layers" in text


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ep-size=8,x", "--ep-size must be up to 16 whole numbers between 1 and 256"),
        ("--tokens=0", "--tokens must be up to 16 whole numbers between 1 and 1048576"),
        ("--costs=1,nan,2", "--costs must be three numbers"),
        ("--html=a.npy", "--html must not be the file of --load"),
        ("--config=a.npy", "--config must be a MoE model's config.json"),
    ],
)
def test_bad_input_is_named(advise, flag, message):
    result = advise("--load=a.npy", flag)
    assert (result.returncode, message in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("fields", "bits"),
    [
        ({"quantization_config": None}, (16, 16)),
        ({}, (8, 8)),
        ({"expert_dtype": "fp4"}, (4, 8)),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, (4, 16)),
        ({"quantization_config": {"config_groups": {"0": {"weights": {"num_bits": 4}}}}}, (4, 16)),
    ],
)
def test_an_experts_size_follows_its_quantisation(fields, bits):
    model = models.parse(json.dumps(DEEPSEEK | fields).encode("utf-16"))
    assert (model.weight_bits, model.compute_bits) == bits
    assert model.expert_bytes == 3 * 7168 * 2048 * bits[0] // 8
