"""The worker of cpu_platform.py."""

import contextlib

import cpu_kernels
import pytest
import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.v1.worker.cpu import buffer_utils
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.workspace import init_workspace_manager


class Communicator(CpuCommunicator):
    """With the exchanges of uneven batches, which vLLM has only on GPUs."""

    def all_gatherv(self, tensors, dim=0, sizes=None):
        ranks = [None] * self.world_size
        torch.distributed.all_gather_object(
            ranks, [each.clone() for each in tensors], self.cpu_group
        )
        return [torch.cat(parts, dim) for parts in zip(*ranks, strict=True)]

    def reduce_scatterv(self, tensor, dim=-1, sizes=None):
        return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]


def attend(layer, query, key, value, *_, **__):
    """For one request at a time, whose prompt has several tokens. The layer keeps its own cache."""
    query, *new = (
        each.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for each in (query, key, value)
    )
    is_prompt = query.shape[1] > 1
    seen = [] if is_prompt else [getattr(layer, "seen", torch.stack(new)[:, :, :0])]
    layer.seen = torch.cat([*seen, torch.stack(new)], 2)
    output = torch.nn.functional.scaled_dot_product_attention(
        query, *layer.seen, is_causal=is_prompt, scale=layer.impl.scale, enable_gqa=True
    )
    return output.transpose(0, 1).flatten(1)


class Worker(CPUWorker):
    def __init__(self, *arguments, **options):
        patch = pytest.MonkeyPatch()
        cpu_kernels.install(patch)
        patch.setattr(torch.ops._C, "init_cpu_memory_env", lambda nodes: None, raising=False)
        # The second model runner of vLLM 0.26.0 expects pinned memory, and a KV cache.
        patch.setattr(buffer_utils, "is_uva_available", lambda: True, raising=False)
        patch.setattr(BlockTables, "apply_staged_writes", lambda self: None)
        patch.setattr(Attention, "forward", lambda self, query, *others, **named: query)
        for name in ("get_kv_cache_spec", "get_kv_cache_config"):
            patch.setattr(Attention, name, lambda self, config: None, raising=False)
        super().__init__(*arguments, **options)

    def use_plain_torch(self):
        """A pretrained model needs attention, and is too large for Triton's interpreter."""
        Attention.forward = attend
        triton_moe.invoke_fused_moe_triton_kernel = cpu_kernels.multiply

    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)

    def _maybe_get_memory_pool_context(self, *given, **named):
        return contextlib.nullcontext()
