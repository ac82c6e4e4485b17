"""afd-plugin's own workers, runners and model, exchanging through moeroute."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import model
import numpy as np
import pytest
import torch
from deployment import GRAPHS, HAS_GPU, MICRO_BATCHES, Deployment, await_ready, free_port

import moeroute

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("afd_plugin") is None,
    reason="needs afd-plugin, which is not installed",
)
on_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU: the host has no graphs")
kills = pytest.mark.skipif(
    "CUDA_MPS_PIPE_DIRECTORY" in os.environ,
    reason="needs processes that may be killed: not under MPS",
)

# Each attention worker's, of other sizes.
PROMPTS = ([[1, 2, 3, 4, 5], [6], [7, 8, 9], [10, 11]], [[20, 21, 22]])
TOKENS = 3


@contextlib.contextmanager
def deployed(checkpoint):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        made = Deployment(Path(folder), checkpoint)
        try:
            yield made
        finally:
            made.stop()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return model.write(tmp_path_factory.mktemp("model"))


@pytest.fixture
def deployment(checkpoint):
    with deployed(checkpoint) as made:
        yield made


def generate(attentions):
    for engine, prompts in zip(attentions, PROMPTS, strict=False):
        engine.tell("generate", prompts, TOKENS)
    return [each.answer() for each in attentions]


def assert_like_stock(outputs, stock, atol=0.005):
    """`stock` is vLLM alone, in one process."""
    for ours, prompts in zip(outputs, PROMPTS, strict=False):
        assert "error" not in ours, ours
        theirs = stock.ask("generate", prompts, TOKENS)
        torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("attentions", "options"),
    [
        pytest.param(1, {}, id="1A1F"),
        pytest.param(1, MICRO_BATCHES, id="1A1F-micro_batches"),
        pytest.param(2, {"gate_on_attention": True}, id="2A1F-gate_on_attention"),
        pytest.param(
            1,
            GRAPHS | {"gate_on_attention": True},
            id="1A1F-graphs-gate_on_attention",
            marks=on_a_gpu,
        ),
        pytest.param(1, GRAPHS | MICRO_BATCHES, id="1A1F-graphs-micro_batches", marks=on_a_gpu),
        pytest.param(2, GRAPHS, id="2A1F-graphs", marks=on_a_gpu),
    ],
)
def test_a_split_model_has_the_logits_of_a_whole_one(deployment, attentions, options):
    stock = deployment.engine({})
    (ffn,), engines = deployment.start(attentions, **options)
    await_ready(ffn, stock, *engines)
    for _ in range(2):  # The second time, the alignment comes with the routes.
        assert_like_stock(generate(engines), stock)

    report = ffn.ask("moeroute_report")
    assert list(report) == ["model.layers.1.mlp.experts", "model.layers.2.mlp.experts"]
    assert ffn.ask("fused_sums") == len(report)
    has_gate = "gate_on_attention" not in options
    for layer in report.values():
        assert layer["taken"] == ["gate"] * has_gate + ["topk", "alignment", "combine"]
        assert "why_local" not in layer
        by_lanes = layer["lanes"]["served"] + layer["lanes"]["in_line"]
        if HAS_GPU and has_gate and "enable_dbo" not in options:
            assert by_lanes == 0
        else:
            assert by_lanes >= 2 * 2 * TOKENS


def test_in_16_bits_it_has_those_of_a_whole_model_with_the_same_gate(deployment):
    whole = deployment.engine({"dtype": "float16"}, MOEROUTE_VLLM="local")
    (ffn,), (attention,) = deployment.start(dtype="float16")
    await_ready(ffn, whole, attention)
    assert_like_stock(generate([attention]), whole, atol=0.03)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU, for vLLM's FP8 experts")
@pytest.mark.parametrize("options", [GRAPHS, MICRO_BATCHES], ids=["graphs", "micro_batches"])
def test_fp8_experts_give_those_of_a_whole_model(deployment, tmp_path, options):
    fp8 = {"model": str(model.write(tmp_path / "fp8", fp8=True)), "dtype": "float16"}
    whole = deployment.engine(fp8, MOEROUTE_VLLM="local")
    (ffn,), (attention,) = deployment.start(**fp8, **options)
    await_ready(ffn, whole, attention)
    for _ in range(2):  # The second time, the alignment comes with the routes.
        (ours,) = generate([attention])
        assert "error" not in ours, ours
        theirs = whole.ask("generate", PROMPTS[0], TOKENS)
        # Other rounding in attention moves values by a step of FP8, and may change a later token.
        errors = (torch.tensor(ours) - torch.tensor(theirs)).abs().mean(2)
        print(errors)
        assert errors.median() < 0.03
    for layer in ffn.ask("moeroute_report").values():
        assert layer["taken"] == ["gate", "topk", "quantize", "alignment", "combine"]


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tensor", "expert"])
def test_two_ffn_workers_share_the_experts(deployment, expert_parallel):
    if HAS_GPU:
        pytest.skip("needs the host: vLLM's FFN workers exchange by NCCL, each on its own GPU")
    stock = deployment.engine({})
    ffns, attentions = deployment.start(2, 2, enable_expert_parallel=expert_parallel)
    await_ready(*ffns, stock, *attentions)
    assert_like_stock(generate(attentions), stock)
    for ffn in ffns:
        for layer in ffn.ask("moeroute_report").values():
            assert layer["taken"] == ["gate", "topk", "alignment", "combine"]


@kills
def test_a_step_that_loses_its_ffn_worker_fails(deployment):
    (ffn,), (attention,) = deployment.start()
    await_ready(ffn, attention)
    generate([attention])  # The FFN worker may still have been in a warm-up step.
    ffn.ask("die_in_a_step")
    # With one token, no later step can be the one that fails.
    assert attention.ask("generate", PROMPTS[0], 1) == {
        "error": "a step has lost its FFN output: FFN worker 0 has gone"
    }


@kills
def test_a_step_whose_ffn_worker_freezes_fails(deployment):
    (ffn,), (attention,) = deployment.start()
    await_ready(ffn, attention)
    generate([attention])
    ffn.ask("die_in_a_step", int(signal.SIGSTOP))
    assert attention.ask("generate", PROMPTS[0], 1) == {
        "error": "a step has lost its FFN output: FFN worker 0 is frozen: it has been silent "
        "for 20 s"
    }


@kills
def test_the_others_name_an_attention_worker_that_dies(deployment):
    (ffn,), attentions = deployment.start(2)
    await_ready(ffn, *attentions)
    attentions[1].ask("die_in_a_step")
    assert all("error" in each for each in generate(attentions))
    assert ffn.answer() == {"error": "FFN worker 0 cannot take a step: attention worker 1 has gone"}
    assert any(
        "attention worker 0: attention worker 1 has gone" in each for each in attentions[0].log
    )


def test_both_sides_refuse_settings_that_disagree(deployment):
    (ffn,), (attention,) = deployment.start(attention={"dtype": "bfloat16"})
    rule = "dtype must be the same in every worker, got "
    assert [ffn.answer(), attention.answer()] == [
        {"error": rule + "'float32' in FFN worker 0 and 'bfloat16' in attention worker 0"},
        {"error": rule + "'bfloat16' in attention worker 0 and 'float32' in FFN worker 0"},
    ]


def test_workers_on_two_nodes_keep_afd_plugins_transport(deployment):
    if HAS_GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, or none: NCCL refuses two ranks on one")
    stock = deployment.engine({})
    (ffn,), (attention,) = deployment.start(attention={"on_another_node": True}, apart=True)
    await_ready(ffn, stock, attention)
    assert_like_stock(generate([attention]), stock)
    for each in (ffn, attention):
        assert sum("leaves the tokens to NCCL" in line for line in each.log) == 1
    for layer in ffn.ask("moeroute_report").values():
        assert (layer["taken"], "lanes" in layer) == (
            ["gate", "topk", "alignment", "combine"],
            False,
        )


def run(deployment, *arguments, **settings):
    command = [sys.executable, "-m", "moeroute", *arguments]
    return subprocess.check_output(
        command, env=os.environ | deployment.settings | settings, text=True
    )


@pytest.mark.parametrize(
    ("embedded", "options"),
    [
        pytest.param(True, {}, id="embedded"),
        pytest.param(False, {}, id="the_nodes_own"),
        pytest.param(True, GRAPHS, id="graphs", marks=on_a_gpu),
        pytest.param(True, MICRO_BATCHES, id="micro_batches", marks=on_a_gpu),
    ],
)
def test_the_server_counts_the_load(deployment, embedded, options, tmp_path):
    metrics = f"127.0.0.1:{free_port()}"
    address = f"unix:{deployment.settings['XDG_RUNTIME_DIR']}/own.sock"
    with contextlib.ExitStack() as stack:
        if embedded:
            deployment.settings["MOEROUTE_AFD_METRICS"] = metrics
        else:
            deployment.settings["MOEROUTE_AFD_SERVER"] = address
            stack.enter_context(moeroute.serve(address, metrics=metrics, expert_metrics=True))
        (ffn,), (attention,) = deployment.start(**options)
        await_ready(ffn, attention)

        def routes_by_layer():
            server = [] if embedded else ["--server", address]
            time.sleep(2.5)  # For the worker's next report.
            if "no routes" in run(deployment, "top", "--once", *server):
                return []
            run(deployment, "top", "--export", tmp_path / "load.npy", *server)
            return np.load(tmp_path / "load.npy").sum(1).tolist()

        assert routes_by_layer() == []
        generate([attention])
        tokens = sum(len(prompt) + TOKENS - 1 for prompt in PROMPTS[0])
        routes = tokens * model.CONFIG["num_experts_per_tok"]
        assert routes_by_layer() == [0, routes, routes]
        with urllib.request.urlopen(f"http://{metrics}/metrics") as page:
            assert 'layer="2"' in page.read().decode()


def test_reloaded_gates_reach_the_server(deployment, tmp_path):
    first = str(model.write(tmp_path / "first"))
    other = str(model.write(tmp_path / "other", gates_seed=1))
    stock = deployment.engine({"model": other})
    (ffn,), (attention,) = deployment.start(model=first)
    await_ready(ffn, stock, attention)
    generate([attention])
    model.write(tmp_path / "first", gates_seed=1)
    assert ffn.ask("reload") is None
    assert_like_stock(generate([attention]), stock)


@pytest.mark.parametrize(
    ("settings", "detail"),
    [
        ({"MOEROUTE_AFD": "1"}, "would exchange through moeroute"),
        ({"MOEROUTE_AFD": ""}, "would not use moeroute: MOEROUTE_AFD is not 1"),
        ({"MOEROUTE_AFD": "1", "VLLM_PLUGINS": "afd,x"}, "VLLM_PLUGINS is 'afd,x'"),
    ],
    ids=["on", "off", "not_loaded"],
)
def test_doctor_says_whether_it_would_be_used(deployment, settings, detail):
    findings = json.loads(run(deployment, "doctor", "--json", **settings))
    assert next(each for each in findings if each["name"] == "afd-plugin")["detail"].endswith(
        detail
    )
