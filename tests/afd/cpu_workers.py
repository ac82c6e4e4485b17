"""afd-plugin's own workers, runners and model, with vLLM's CPU classes beneath them."""

import copy
import types

import cpu_worker
import torch
from afd_plugin.connectors.gpu import p2p
from afd_plugin.model_executor.models import deepseek_v2
from afd_plugin.v1.worker import attention_worker, ffn_worker
from vllm.v1.worker import ubatching
from vllm.v1.worker.cpu_model_runner import CPUModelRunner


class AttentionRunner(CPUModelRunner, attention_worker.AFDAttentionModelRunner):
    get_model = attention_worker.AFDAttentionModelRunner.get_model

    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        if self.parallel_config.use_ubatching:
            self._install_afd_ubatch_wrapper()

    def _build_attention_metadata(self, *arguments, **options):
        super()._build_attention_metadata(*arguments, **options)
        return None, None  # With no cache vLLM gives an empty dict, and none for each micro-batch.


class Attention(attention_worker.AFDAttentionWorker, cpu_worker.Worker):
    pass


class Ffn(ffn_worker.AFDFFNWorker, cpu_worker.Worker):
    pass


class _Native:
    """vLLM's DeepSeek, as afd-plugin's sees it: only on CUDA does that leave the experts remote."""

    current_platform = copy.copy(deepseek_v2.native.current_platform)
    current_platform.device_type = "cuda"
    _module = deepseek_v2.native

    def __getattr__(self, name):
        return getattr(self._module, name)


class _TorchOnTheHost:
    def device(self, _):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def _replace_nccl():
    """For afd-plugin's own connector."""
    connector, make_group = p2p.P2pNcclAFDConnector, p2p.init_afd_process_group
    p2p.torch = _TorchOnTheHost()
    p2p.init_afd_process_group = lambda **named: make_group(**named | {"backend": "gloo"})
    p2p.PyNcclCommunicator = lambda **_: None
    connector._send_hidden_states = lambda _, rows, to, group, __: group.send_obj(rows, to)
    connector._recv_hidden_states = lambda _, source, group, *__, **___: group.recv_obj(source)


_replace_nccl()
deepseek_v2.native = _Native()
attention_worker.AFDAttentionModelRunner = AttentionRunner
for _module in (attention_worker, ffn_worker):
    _module.assert_compatible_afd_stack = lambda *_, **__: None  # It refuses these subclasses.
# Micro-batches take turns on the host, and need no stream for that.
_STREAM = types.SimpleNamespace()
torch.cuda.Stream = lambda *_, **__: _STREAM
torch.cuda.current_stream = ubatching.current_stream = lambda *_: _STREAM
