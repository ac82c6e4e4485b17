"""What a later afd-plugin might do that the connector does not know."""

import sys
import types

import pytest
import torch

pytest.importorskip("afd_plugin", reason="needs afd-plugin, which is not installed")

from afd_plugin.connectors import AFDConnectorFactory

from moeroute.vllm_plugin import config
from moeroute.vllm_plugin.afd import connector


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
    connector.watch_factory.__wrapped__()
    assert AFDConnectorFactory.create_connector(rank=0) == {"rank": 0}
    assert "moeroute carries no tokens, as afd-plugin's connector is a dict" in caplog.text
