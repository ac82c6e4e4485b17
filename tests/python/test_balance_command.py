"""`moeroute balance`, and the engines' files."""

import base64
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import yaml
from command_line import command

from moeroute._files import loads, models, placements

FORMAT_1 = Path(__file__).parent / "format1"  # As release 1.0.0 writes them.
LOAD = [[2, 2, 8], [5, 0, 5]]
# Its layers 1 and 3 have experts.
MODEL = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "decoder_sparse_step": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
COUNTS = [[0] * 4, [8, 8, 2, 2], [0] * 4, [5] * 4]
TABLE = [
    "layer  before  after   moves",
    "    1   0.625  1.000       2",
    "    3   1.000  1.000       0",
    "  all   0.812  1.000       2",
    "25.0% of the slots get an expert from another rank",
]


@pytest.fixture
def balance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("load.npy", LOAD)

    Path("config.json").write_text(json.dumps(MODEL))

    def run(*arguments):
        has_load = any(each.startswith(("--load", "--routes")) for each in arguments)
        return command("balance", *["--load=load.npy"] * (not has_load), "--ep-size=2", *arguments)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_shows_the_change_and_writes_both_forms(balance, encoding):
    text = json.dumps({"physical_to_logical_map": [[0, 2, 1, 0], [0, 1, 2, 1]]}, indent=2)
    Path("now.txt").write_text(text, encoding, newline="\r\n")
    assert balance("--current=now.txt", "--out=new.json").stdout.splitlines() == [
        "layer  before  after   moves",
        "    0   0.667  1.000       1",
        "    1   1.000  1.000       0",
        "  all   0.833  1.000       1",
        "12.5% of the slots get an expert from another rank",
        "The load is 12 routes a layer over an unknown time, in 2 MoE layers.",
    ]
    slots = [[0, 2, 1, 2], [0, 1, 2, 1]]
    assert json.loads(Path("new.json").read_text()) == {"physical_to_logical_map": slots}
    assert balance("--current=new.json", "--out=new.safetensors").returncode == 0
    saved = safetensors.numpy.load_file("new.safetensors")
    assert {name: each.tolist() for name, each in saved.items()} == {
        "physical_to_logical_map": slots,
        "logical_to_physical_map": [[[0, -1], [2, -1], [1, 3]], [[0, -1], [1, 3], [2, -1]]],
        "logical_replica_count": [[1, 1, 2], [1, 2, 1]],
    }
    assert "\n0.0% of the slots" in balance("--current=new.safetensors").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("[[1, 2, 3]", "Expecting ',' delimiter"),
        ("[[1, 2, null]]", "it holds something other than numbers"),
        ("[[[1, 2]]]", "--load must have a row for each layer, got shape [1, 1, 2]"),
        ("[[1, -2]]", "load[0][1] must be finite and not negative, got -2"),
        ("[[0, 0], [0, 0]]", "every count is zero"),
        ("layer,expert\n1,2", "it starts with 'layer,expert"),
        ("[[1, 2, 3]]", "ep_size must be a positive divisor of num_physical_experts (3), got 2"),
    ],
)
def test_the_command_names_a_bad_load_and_writes_nothing(balance, text, message):
    Path("bad.json").write_text(text)
    result = balance("--load=bad.json", "--out=new.json")
    assert (result.returncode, Path("new.json").exists()) == (1, False)
    assert result.stderr.startswith("moeroute: ")
    assert message in result.stderr


@pytest.mark.parametrize("name", ["placement.npz", "placement.safetensors", "placement.json"])
def test_the_files_of_the_first_release_open(balance, name):
    saved = placements.read("--current", str(FORMAT_1 / name))
    assert (saved.slots.tolist(), saved.layers) == ([[0, 2, 1, 2], [0, 1, 2, 1]], None)
    assert loads.read(str(FORMAT_1 / "load.npy")).counts.tolist() == LOAD
    shown = balance(f"--load={FORMAT_1}/load.npy", f"--current={FORMAT_1 / name}").stdout
    assert "  all   1.000  1.000       0" in shown


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("steps", [False, True])
def test_sglangs_dump_is_balanced_over_its_moe_layers_from_the_order_that_runs(
    balance, steps, zipped
):
    counts = torch.tensor(COUNTS, dtype=torch.int32)
    counts = torch.stack([counts // 2, 0 * counts, counts - counts // 2]) if steps else counts
    dump = {"rank": 0, "logical_count": counts, "average_utilization_rate_over_window": None}
    torch.save(dump, "dump.pt", _use_new_zipfile_serialization=zipped)
    assert balance("--load=dump.pt", "--config=.").stdout.splitlines() == [
        *TABLE,
        "The load is 10 tokens over an unknown time, in 2 MoE layers.",
    ]


def test_a_pickle_runs_no_code(balance):
    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"logical_count": Touch()}, "zipped.pt")
    Path("plain.pt").write_bytes(pickle.dumps(Touch(), 2))
    for name in ("zipped.pt", "plain.pt"):
        assert "a pickle of more than tensors" in balance(f"--load={name}").stderr
    assert not Path("ran").exists()


@pytest.mark.parametrize("form", ["npy", "npz", "reply", "lines"])
def test_vllms_routed_experts_are_a_load(balance, form):
    ids = np.zeros((10, 4, 2), np.uint8)
    ids[:, 1], ids[:, 3] = [[0, 1]] * 8 + [[2, 3]] * 2, [[0, 2], [1, 3]] * 5
    requests = np.split(ids, [3])

    def saved(array):
        np.save(buffer := io.BytesIO(), array)
        return buffer.getvalue()

    choices = [{"routed_experts": base64.b64encode(saved(each)).decode()} for each in requests]
    with open("routes", "wb") as file:
        if form == "npz":
            np.savez(file, *requests)
        elif form == "npy":
            file.writelines(map(saved, requests))
        else:
            replies = [choices] if form == "reply" else [[each] for each in choices]
            file.write(
                "\r\n".join(json.dumps({"choices": each}) for each in replies).encode("utf-8-sig")
            )
    assert balance("--routes=routes", "--config=config.json").stdout.splitlines()[:-1] == TABLE
    assert (
        "it has expert 3, and the model only 2" in balance("--routes=routes", "--experts=2").stderr
    )


def test_a_capture_of_zeros_is_no_load(balance):
    np.save("zeros.npy", np.zeros((10, 4, 2), np.uint8))
    assert "every count is zero" in balance("--routes=zeros.npy", "--experts=4").stderr


@pytest.mark.parametrize("name", ["p.npz", "p.safetensors", "p.json", "p.pt", "p.yaml"])
def test_each_engine_gets_its_own_file_by_layer_number(balance, name):
    np.save("moe_layers.npy", COUNTS[1::2])
    given = "--load=moe_layers.npy", "--config=config.json"
    assert balance(*given, f"--out={name}").stdout.splitlines()[:-1] == TABLE
    match name:
        case "p.npz":
            file = np.load(name)
            assert (file["layer_ids"].tolist(), file["world_size"]) == ([1, 3], 2)
            rows = file["phys2log"]
        case "p.yaml":
            file = yaml.safe_load(Path(name).read_text())
            assert (list(file["initial_global_assignments"]), file["num_slots"]) == ([1, 3], 4)
            rows = list(file["initial_global_assignments"].values())
        case "p.safetensors":
            rows = safetensors.numpy.load_file(name)["physical_to_logical_map"][1::2]
        case _:
            file = (
                torch.load(name, weights_only=True)
                if name == "p.pt"
                else json.loads(Path(name).read_text())
            )
            assert list(file) == ["physical_to_logical_map"]
            rows = file["physical_to_logical_map"][1::2]
    by_rank = (
        np.take_along_axis(np.array(COUNTS[1::2]), np.asarray(rows), 1).reshape(2, 2, 2).sum(2)
    )
    assert by_rank.tolist() == [[10, 10]] * 2
    assert "  all   1.000  1.000       0" in balance(*given, f"--current={name}").stdout


def test_before_is_the_order_that_runs_whatever_the_new_slots(balance):
    np.save("counts.npy", COUNTS)
    lines = balance(
        "--load=counts.npy", "--num-physical-experts=6", "--out=p.npz"
    ).stdout.splitlines()
    assert lines[1].split()[:3] == ["1", "0.625", "1.000"]
    first, second = np.load("p.npz")["physical_to_logical_map"][1].reshape(2, 3)
    assert int(lines[1].split()[3]) == (first >= 2).sum() + (second < 2).sum()


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (COUNTS[:3], "the model's 4 layers or 2 MoE layers, but has 3"),
        (COUNTS[::-1], "it has routes in layer 0, and the model no experts there"),
        (LOAD, "it has 3 experts, and the model 4"),
    ],
)
def test_a_load_of_another_model_is_refused(balance, counts, message):
    np.save("other.npy", counts)
    assert message in balance("--load=other.npy", "--config=config.json").stderr


def test_rows_without_numbers_are_given_to_the_only_layers_that_fit():
    model = models.Model(8, 2, layers=5, prediction_layers=1, moe_layers=[2, 3, 4])
    assert [model.layers_of_rows(rows) for rows in (3, 4, 5, 6)] == [
        [2, 3, 4],
        [2, 3, 4, 5],
        [0, 1, 2, 3, 4],
        [0, 1, 2, 3, 4, 5],
    ]


def test_a_file_of_a_later_format_is_refused(balance):
    np.savez("later.npz", load=LOAD, moeroute=json.dumps({"format": 3}))
    assert "its format is 3, and this release reads up to 2" in balance("--load=later.npz").stderr
