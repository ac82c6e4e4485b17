"""The parts of the whole-model benchmarks that measure nothing."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import moeroute
from moeroute import ops

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


def kernel(name, start, us, launch=7):
    return {"cat": "kernel", "name": name, "ts": start, "dur": us, "args": {"correlation": launch}}


def test_a_stretch_runs_from_the_last_norm_to_the_first_expert_gemm(bench):
    events = [
        {"cat": "cuda_runtime", "name": "cudaGraphLaunch", "args": {"correlation": 7}},
        {"ph": "M", "name": "process_name"},
        kernel("fused_moe_kernel", 40, 30),
        kernel("triton_red_fused_rms_norm_0", 0, 2),
        kernel("attention", 2, 8),
        kernel("triton_red_fused_add_mean_mul_pow_rsqrt_1", 10, 3),
        kernel("gate", 12, 5),
        kernel("topk<Renormalize>", 17, 4),
        kernel("fused_moe_kernel", 22, 15),
        kernel("rms_norm_kernel", 100, 2, launch=8),
        kernel("fused_moe_kernel", 150, 2, launch=8),
    ]
    script = bench("timeline")
    assert script.stretches(events, script.Ends()) == [
        (9, [(-1, 5, "gate"), (4, 4, "topk<Renormalize>")])
    ]
    after = script.Ends(script.EXPERT_GEMM, script.NORM)
    assert script.stretches(events[1:], after) == [(30, [])]


def test_the_summary_gives_what_a_layer_saves(bench):
    stretch = bench("timeline").Stretch(9, [(1, 5, "gate")])
    unseen = [[None, None]] * 4
    stock = {
        "mode": "stock",
        "where": "here",
        "step_us": [100, 200, 300, 400],
        "ends": unseen,
        "layers": 4,
    }
    local = {"mode": "local", "step_us": [92, 200, 304, 400], "ends": [[stretch, None], *unseen]}
    stock["tokens"], local["tokens"] = [[1, 2, 3], [4, 5, 6]], [[1, 2, 3], [4, 0, 6]]
    local["report"] = {"layers": 4}
    lines = bench("vllm_model").summary([stock, local], kernels=True)
    assert [" ".join(line.split()) for line in lines[6:]] == [
        "local 1 92.0 2.0 9.0 unseen",
        "at 1.0 for 5.0 gate",
        "local 16 200.0 0.0 unseen unseen",
        "local 128 304.0 -1.0 unseen unseen",
        "local 4096 400.0 0.0 unseen unseen",
        "local: agree 0.800; layers: 4",
    ]


def test_the_summary_gives_what_splitting_costs_a_layer(bench):
    stretch = bench("timeline").Stretch(9, [])
    whole = {"mode": "whole", "where": "here", "step_us": [100, 200, 300], "tokens": [[1, 2]]}
    split = {"mode": "moeroute", "step_us": [140, 280, 420], "tokens": [[1, 3]]}
    split |= {"routing": [stretch, None, None], "ahead": [0, 0.5, 1]}
    lines = bench("vllm_afd").summary([whole, split], layers=4, kernels=False)
    assert [" ".join(line.split()) for line in lines[5:]] == [
        "moeroute 1 140.0 10.0 9.0 0.00",
        "moeroute 16 280.0 20.0 unseen 0.50",
        "moeroute 128 420.0 30.0 unseen 1.00",
        "moeroute: agree 0.500",
    ]


def test_only_a_gate_that_depends_on_the_batch_changes_experts(bench):
    script, config = bench("vllm_gate"), moeroute.RouterConfig(num_experts=16, topk=2)
    hidden, weight = torch.randn(128, 96).bfloat16(), torch.randn(16, 96).bfloat16() / 10

    def changes(gate):
        return script.changes(gate, lambda each: moeroute.local().route(config, each).ids, hidden)

    assert changes(lambda rows: ops.gate(rows, weight)) == [(0, 0)] * len(script.BATCHES)
    assert changes(lambda rows: ops.gate(rows, weight) * (1 if len(rows) < 64 else -1)) == [
        (0, 0) if batch < 64 else (128, 128) for batch in script.BATCHES
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and this machine has none")
@pytest.mark.parametrize(("model", "attention"), [("qwen3", "ATTN"), ("deepseek", "MLA")])
def test_the_scripts_run(model, attention):
    def output(script, *options):
        command = [sys.executable, BENCH / script, "--model", model, "--backend=triton", *options]
        command.append(f'--engine={{"attention_backend": "TRITON_{attention}"}}')
        return subprocess.check_output(command, text=True)

    timed = output(
        "vllm_model.py", "--modes=local", "--steps=4", '--config={"num_hidden_layers":2}'
    )
    assert "layers whose alignment it runs: 2" in timed
    assert "unseen" not in timed
    last = output("vllm_gate.py", "--tokens=4096").splitlines()[-1].split()
    assert (last[0], last[3:]) == ("4096", ["0", "0"])
