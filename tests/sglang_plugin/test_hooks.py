"""SGLang only logs a plugin's failure. None may leave a user believing that moeroute serves."""

import json
import subprocess
import sys
import types

import pytest
from sglang.srt.layers.moe import topk
from sglang.srt.plugins.hook_registry import HookRegistry

from moeroute import sglang_plugin
from moeroute._engine.settings import Settings
from moeroute.sglang_plugin import hooks


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MOEROUTE_SGLANG", "lane"),
        ("MOEROUTE_LEAVE", "all"),
        ("MOEROUTE_METRICS", "here"),
        ("MOEROUTE_EPLB_PLACEMENT", "missing.json"),
    ],
)
def test_a_bad_setting_ends_the_start(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=f"{name} must .*{value}"):
        sglang_plugin.register()


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("select_experts", lambda logits: None, "must take (hidden_states,"),
        ("TopKConfig", lambda temperature: None, "temperature"),
    ],
)
def test_it_stands_aside_from_another_release(monkeypatch, caplog, name, value, reason):
    before = {target: len(each) for target, each in HookRegistry._hooks.items()}
    monkeypatch.setattr(topk, name, value)
    sglang_plugin.register()
    assert "does not fit this SGLang" in caplog.text
    assert reason in caplog.text
    assert {target: len(each) for target, each in HookRegistry._hooks.items()} == before


def test_a_hook_that_was_not_applied_ends_the_start(monkeypatch):
    from sglang.srt.model_executor.model_runner import ModelRunner

    monkeypatch.setattr(HookRegistry, "_patched", HookRegistry._patched - {hooks._SELECT})
    with pytest.raises(RuntimeError, match=r"has not applied .*select_experts"):
        ModelRunner.load_model(None)


def test_it_stands_aside_under_torch_compile(flags, caplog):
    flags("graph", enable_torch_compile=True)
    runner = types.SimpleNamespace(device="cuda", is_draft_worker=True)
    assert hooks._load_model(Settings("local"), set(), lambda _: "loaded", runner) == "loaded"
    assert "serves no layer, as SGLang has --enable-torch-compile" in caplog.text


@pytest.mark.parametrize(("allowed", "status"), [("", "ok"), ("another", "limited")])
def test_doctor(monkeypatch, allowed, status):
    monkeypatch.setenv("SGLANG_PLUGINS", allowed)
    printed = subprocess.check_output([sys.executable, "-m", "moeroute", "doctor", "--json"])
    (finding,) = (each for each in json.loads(printed) if each["name"] == "SGLang")
    assert finding["status"] == status
    assert ("would use moeroute" if status == "ok" else "SGLANG_PLUGINS") in finding["detail"]
