"""What one of vLLM's routers computes, in moeroute's terms."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from .. import RouterConfig, local, ops
from .._stages import Constants, Inputs
from ._alignment import Blocks
from ._gate import Logits


def can_wait(tensor: Tensor) -> bool:
    """Whether the host may wait for its stream: not in a capture, nor in a later micro-batch."""
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not capturing and dbo_current_ubatch_id() == 0


class Layer:
    """Reads its router's settings at the first step, and its tensors anew at each."""

    def __init__(self, router: Any, experts: int, number: int | None) -> None:
        self.router = router
        self._experts = experts
        self.number = number
        # By exact class: a subclass may route in any way.
        stock = (GroupedTopKRouter, FusedTopKRouter, FusedTopKBiasRouter)
        self.has_stock_router = type(router) in stock

    def _setting(self, name: str, default: Any = None) -> Any:
        return getattr(self.router, name, default)

    @functools.cached_property
    def obstacle(self) -> str:
        """Why moeroute would not give this router's answers, if so."""
        if not self.has_stock_router:
            return f"its router is a {type(self.router).__name__}"
        groups = self._setting("num_expert_group")
        if groups is not None and (groups >= self._experts or self._experts % groups != 0):
            return f"its {self._experts} experts do not form {groups} groups of several"
        if self._setting("num_fused_shared_experts", 0):
            return "its shared experts are fused"
        if self._setting("bias_vl") is not None:
            return "its image tokens have a bias of their own"
        try:
            ranking = dataclasses.replace(self.config(), hash_routing=False)
            local().route(ranking, np.empty((0, self._experts), np.float32))
        except ValueError as error:
            return f"its router is beyond moeroute's: {error}"
        return ""

    def config(self) -> RouterConfig:
        return self._config

    @functools.cached_property
    def _config(self) -> RouterConfig:
        return RouterConfig(
            num_experts=self._experts,
            topk=self.router.top_k,
            num_expert_group=self._setting("num_expert_group", 1),
            topk_group=self._setting("topk_group", 1),
            scoring_func=self.router.scoring_func,
            renormalize=bool(self.router.renormalize),
            # Not the model's: some layers scale their output instead.
            routed_scaling_factor=self._setting("routed_scaling_factor", 1.0),
            hash_routing=self._setting("_hash_indices_table") is not None,
        )

    def bias(self) -> Tensor | None:
        bias = self._setting("e_score_correction_bias")
        return None if bias is None or self._config.hash_routing else bias.detach().float()

    def tables(self) -> Constants:
        if not self._config.hash_routing:
            return {}
        return {"tid2eid": self.router._hash_indices_table.detach()}

    def inputs(self, tokens: int, input_ids: Tensor | None) -> Inputs:
        masks = self._setting("masks_padding", False)  # Later releases give padding ids of -1.
        return {
            "is_padding": base_router.get_moe_padding_mask(tokens) if masks else None,
            "input_ids": input_ids if self._config.hash_routing else None,
        }

    def route(
        self, logits: Tensor, inputs: Inputs, blocks: Blocks | None = None
    ) -> tuple[Tensor, ...]:
        """Weights, ids and the alignment for `blocks`, which a hash layer must not be given.

        The ops take less of the host's time than a Router.
        """
        config, mask = self._config, inputs["is_padding"]
        outputs: tuple[Tensor, ...]
        if config.hash_routing:
            outputs = ops.topk_hash(
                logits,
                inputs["input_ids"],
                self.tables()["tid2eid"],
                mask,
                renormalize=config.renormalize,
                routed_scaling_factor=config.routed_scaling_factor,
            )
            return outputs
        operands = logits.operands if isinstance(logits, Logits) and logits.pending() else ()
        outputs = ops._inference_route(
            None if operands else logits,
            self.bias(),
            mask,
            None,
            blocks.expert_map if blocks else None,
            *operands,
            topk=config.topk,
            num_expert_group=config.num_expert_group,
            topk_group=config.topk_group,
            scoring_func=config.scoring_func,
            renormalize=config.renormalize,
            routed_scaling_factor=config.routed_scaling_factor,
            block_size=blocks.size if blocks else 0,
            map_after=blocks.map_after if blocks else False,
        )
        return outputs
