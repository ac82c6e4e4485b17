"""vLLM's real MoE layer. Without a GPU its experts are plain torch, or interpreted Triton."""

import itertools
import logging
import os
from unittest import mock

import pytest
import torch

if not torch.cuda.is_available():
    # Both are read on import. vLLM keeps Triton without a driver only if no device is visible.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import cpu_kernels
from vllm.config import DeviceConfig, KernelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import layer as layers
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.plugins import load_general_plugins
from vllm.v1.worker.workspace import init_workspace_manager

import moeroute
from moeroute import ops, vllm_plugin
from moeroute._engine.layer import Layer
from moeroute._engine.load import Load

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NUMBERS = itertools.count()


class PlainMethod(FusedMoEMethodBase):
    is_monolithic = False

    def create_weights(self, *arguments, **options):
        pass

    def get_fused_moe_quant_config(self, layer):
        return None

    def apply(self, layer, x, topk_weights, topk_ids, **options):
        return x * (topk_weights * (topk_ids + 1) / 64).sum(-1, keepdim=True).to(x.dtype)

    def apply_monolithic(self, layer, x, **options):
        return x


class PlainExperts(RoutedExperts):
    def _get_quant_method(self, prefix, quant_config, moe_config):
        return PlainMethod(moe_config)


class Model:
    def __init__(self, config):
        self.config = config

    def layer(self, *, plain=DEVICE == "cpu", **options):
        factory = getattr(layers, "FusedMoEFactory", None) or layers.FusedMoE
        if hasattr(layers, "RoutedScaleMode") and options.pop("apply_routed_scale_to_output", None):
            options["routed_scale_mode"] = layers.RoutedScaleMode.OUTPUT
        layer = factory(
            **{"num_experts": 64, "top_k": 4, "params_dtype": torch.bfloat16, **options},
            hidden_size=128,
            intermediate_size=128,
            prefix=f"model.layers.{next(NUMBERS)}.mlp",
            routed_experts_cls=PlainExperts if plain else None,
        )
        torch.manual_seed(0)
        for name, weight in layer.named_parameters():
            if name.endswith("_weight"):
                weight.data.normal_(std=0.05)
        layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
        return layer

    def stock_layer(self, **options):
        with mock.patch.dict(os.environ, MOEROUTE_VLLM=""):
            return self.layer(**options)

    def call(self, layer, hidden, *logits, **options):
        context = set_forward_context(None, self.config, num_tokens=len(hidden))
        with context, torch.inference_mode():
            return layer(hidden, *logits, **options)

    def run(self, layer, logits, hidden=None, **options):
        """The layer's output, and the experts that it chose."""
        chosen = []
        layer.router.set_capture_fn(lambda ids: chosen.append(ids.clone()))
        if hidden is None:
            hidden = torch.arange(len(logits) * 128).view(-1, 128).sin().bfloat16()
        output = self.call(layer, hidden, logits, **options)
        if DEVICE == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()  # A copy to the host would lock an embedded server out.
        return output, chosen[0].sort().values if chosen else None


@pytest.fixture(scope="session", autouse=True)
def _vllm(tmp_path_factory):
    os.environ.update(MOEROUTE_VLLM="local", GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig(DEVICE))):
        load_general_plugins()
        init_distributed_environment(
            1, 0, f"file://{tmp_path_factory.mktemp('vllm')}/store", 0, "gloo"
        )
        initialize_model_parallel(1, 1)
    init_workspace_manager(torch.device(DEVICE))


@pytest.fixture
def model(monkeypatch):
    """Call it with a mode. vLLM compiles its grouped top-k, which would only take time here."""
    config = VllmConfig(
        device_config=DeviceConfig(DEVICE), kernel_config=KernelConfig(moe_backend="triton")
    )
    Layer.by_name.clear()  # Earlier tests' layers.
    monkeypatch.setattr(Load, "current", None)
    if DEVICE == "cpu":
        cpu_kernels.install(monkeypatch)

    def in_mode(mode):
        monkeypatch.setenv("MOEROUTE_VLLM", mode)
        vllm_plugin.register()
        return Model(config)

    with (
        set_current_vllm_config(config),
        torch.device(DEVICE),
        torch.compiler.set_stance("force_eager"),
    ):
        yield in_mode


@pytest.fixture
def lane_address(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEROUTE_VLLM_SERVER", f"unix:{tmp_path}/s")
    monkeypatch.setenv("MOEROUTE_VLLM_TIMEOUT_MS", "2000")
    return f"unix:{tmp_path}/s"


@pytest.fixture
def lane_server(lane_address):
    with moeroute.serve(lane_address):
        yield


@pytest.fixture
def calls(monkeypatch):
    """The operators that are called, and for a route the stages that it runs."""
    made = []

    def spy(name):
        real = getattr(ops, name)

        def call(*given, **named):
            stages = [name]
            if name == "_inference_route":
                stages = ["gate"] * (given[0] is None) + ["topk"]
                stages += ["map"] * ("num_physical_experts" in named)
                stages += ["align"] * ("block_size" in named) + ["quantize"] * (
                    "group_size" in named
                )
            made.append("+".join(stages))
            return real(*given, **named)

        monkeypatch.setattr(ops, name, call)

    for name in ("gate", "_inference_route", "topk_hash", "_align_into", "quantize"):
        spy(name)
    return made


@pytest.fixture
def warnings(caplog, monkeypatch):
    """Call it for the plugin's warnings so far."""
    logger = logging.getLogger("vllm.plugins.moeroute")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return lambda: [
        each.getMessage()
        for each in caplog.records
        if each.name == logger.name and each.levelno == logging.WARNING
    ]
