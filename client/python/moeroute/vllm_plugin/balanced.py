"""Forced balanced routing, as a strategy of vLLM's RoutingSimulator."""

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_ep_group
from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import (
    RoutingSimulator,
    RoutingStrategy,
)

from .. import local
from .._engine import settings


class BalancedStrategy(RoutingStrategy):
    def __init__(self) -> None:
        self._topn_per_rank = settings.number("AFD_BENCHMARK_FORCE_LB_TOPN_PER_RANK", int, 0)
        # Outgrown buffers stay, since a captured graph may read them.
        self._buffers: dict[tuple[object, ...], list[tuple[Tensor, Tensor]]] = {}

    def route_tokens(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        top_k: int,
        indices_type: torch.dtype | None = None,
    ) -> tuple[Tensor, Tensor]:
        tokens, experts = hidden_states.shape[0], router_logits.shape[-1]
        group, dtype = get_ep_group(), indices_type or torch.int32
        key = (experts, top_k, group.world_size, group.rank_in_group, hidden_states.device, dtype)
        buffers = self._buffers.setdefault(key, [])
        if buffers and len(buffers[-1][0]) >= tokens:
            weights, ids = buffers[-1]
        else:
            weights, ids = local().balanced(
                num_tokens=1 << max(tokens - 1, 0).bit_length(),
                num_experts=experts,
                topk=top_k,
                ep_size=group.world_size,
                ep_rank=group.rank_in_group,
                topn_per_rank=self._topn_per_rank,
                ids_dtype=dtype,
                like=hidden_states,
            )
            # Under capture, only a replay of that graph fills them.
            if not (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
                buffers.append((weights, ids))
        return weights[:tokens], ids[:tokens]


def register() -> None:
    strategy = BalancedStrategy()
    for name in {"moeroute_balanced", "afd_balanced"}.difference(
        RoutingSimulator.get_available_strategies()
    ):
        RoutingSimulator.register_strategy(name, strategy)
