"""What a later afd-plugin might do that the connector does not know."""

import sys
import types

import pytest
import torch

pytest.importorskip("afd_plugin", reason="needs afd-plugin, which is not installed")

from afd_plugin.connectors import AFDConnectorFactory

from moeroute.vllm_plugin import config
from moeroute.vllm_plugin.afd import connector, ffn


@pytest.mark.parametrize(
    ("method", "given"),
    [
        ("send_attn_output", (torch.zeros(1), None)),
        ("recv_ffn_output", (torch.zeros(1),)),
        ("recv_attn_output", ()),
        ("send_ffn_output", (torch.zeros(1), None)),
    ],
)
def test_an_unknown_argument_is_refused(method, given):
    opened = types.SimpleNamespace(_attention=object(), _ffn=object())
    with pytest.raises(ValueError, match=f"{method} must be given nothing but .* got input_ids"):
        getattr(connector.Connector, method)(opened, *given, input_ids=torch.zeros(1))


def test_only_a_runner_that_is_checked_may_exchange(monkeypatch):
    runners = types.SimpleNamespace(AFDAttentionModelRunner=type("Known", (), {}))
    monkeypatch.setitem(sys.modules, "afd_plugin.v1.worker.attention_model_runner", runners)

    def open_in(self):
        return connector._why_unchecked()

    assert open_in(runners.AFDAttentionModelRunner()) == ""
    assert open_in(object()) == "its runner is no AFDAttentionModelRunner"


def test_another_connector_is_named(monkeypatch, caplog):
    monkeypatch.setattr(config.LOG, "handlers", [caplog.handler])
    monkeypatch.setattr(AFDConnectorFactory, "create_connector", dict)
    monkeypatch.setattr(connector, "EngineArgs", type("Copy", (connector.EngineArgs,), {}))
    connector.install.__wrapped__()
    assert AFDConnectorFactory.create_connector(rank=0) == {"rank": 0}
    assert "moeroute carries no tokens, as afd-plugin's connector is a dict" in caplog.text


@pytest.mark.parametrize(
    ("attentions", "given", "tokens"),
    [(2, None, 8192), (4, None, 4096), (32, None, 2048), (32, 8192, 8192)],
)
def test_many_attention_workers_share_an_ffn_workers_step(attentions, given, tokens, tmp_path):
    afd = {"role": "attention", "num_attention_ranks": attentions}
    arguments = connector.EngineArgs(
        str(tmp_path),
        max_num_batched_tokens=given,
        enable_chunked_prefill=True,
        additional_config={"afd": afd},
    )
    arguments.get_batch_defaults = lambda _: ({None: 8192}, {None: 1024})  # As on an H100.
    connector._sharing_the_ffn_step(getattr(connector.EngineArgs, connector._DEFAULT_SIZES))(
        arguments,
        None,
        types.SimpleNamespace(max_model_len=4096, is_multimodal_model=False),
        types.SimpleNamespace(use_batched_dp_moe=False),
    )
    assert arguments.max_num_batched_tokens == tokens


def test_a_batch_that_is_too_large_is_refused_by_its_flag():
    with pytest.raises(ValueError, match=r"tokens must be at most 2048 for 32 .* got 8192"):
        ffn.Ffn.open(None, None, None, ffn.Shape(32, 8192, 1))
