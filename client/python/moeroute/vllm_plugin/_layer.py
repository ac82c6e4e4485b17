"""What one of vLLM's routers computes, in moeroute's terms."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from .. import RouterConfig, ops
from .._results import Topk
from .._stages import Constants, Inputs


def can_wait(tensor: Tensor) -> bool:
    """Whether the host may wait for its stream: not in a capture, nor in a later micro-batch."""
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not capturing and dbo_current_ubatch_id() == 0


class Layer:
    """Reads its router anew at each use, since the weights load after it is built."""

    def __init__(self, router: Any, experts: int, number: int | None) -> None:
        self._router = router
        self._experts = experts
        self.number = number

    def _setting(self, name: str, default: Any = None) -> Any:
        return getattr(self._router, name, default)

    def obstacle(self) -> str:
        """Why moeroute would not give this router's answers, if so."""
        groups = self._setting("num_expert_group")
        if groups is not None and (groups >= self._experts or self._experts % groups != 0):
            return f"its {self._experts} experts do not form {groups} groups of several"
        if groups is not None and groups > 1 and max(groups, self._router.top_k) > 32:
            return "it has over 32 groups, or experts a token"
        if self._setting("num_fused_shared_experts", 0):
            return "its shared experts are fused"
        if self._setting("bias_vl") is not None:
            return "its image tokens have a bias of their own"
        return ""

    def config(self) -> RouterConfig:
        return RouterConfig(
            num_experts=self._experts,
            topk=self._router.top_k,
            num_expert_group=self._setting("num_expert_group", 1),
            topk_group=self._setting("topk_group", 1),
            scoring_func=self._router.scoring_func,
            renormalize=bool(self._router.renormalize),
            # Not the model's: some layers scale their output instead.
            routed_scaling_factor=self._setting("routed_scaling_factor", 1.0),
            hash_routing=bool(self.tables()),
        )

    def bias(self) -> Tensor | None:
        bias = self._setting("e_score_correction_bias")
        return None if bias is None or self.tables() else bias.detach().float()

    def tables(self) -> Constants:
        table = self._setting("_hash_indices_table")
        return {} if table is None else {"tid2eid": table.detach()}

    def inputs(self, tokens: int, input_ids: Tensor | None) -> Inputs:
        masks = self._setting("masks_padding", False)  # Later releases give padding ids of -1.
        return {
            "is_padding": base_router.get_moe_padding_mask(tokens) if masks else None,
            "input_ids": input_ids if self.tables() else None,
        }

    def route(self, logits: Tensor, inputs: Inputs) -> Topk:
        """In this process. The ops take far less of the host's time than a Router."""
        config, mask = self.config(), inputs["is_padding"]
        weights = {
            "renormalize": config.renormalize,
            "routed_scaling_factor": config.routed_scaling_factor,
        }
        if tables := self.tables():
            return Topk(
                *ops.topk_hash(logits, inputs["input_ids"], tables["tid2eid"], mask, **weights)
            )
        routes = ops.route(
            logits,
            self.bias(),
            mask,
            topk=config.topk,
            num_expert_group=config.num_expert_group,
            topk_group=config.topk_group,
            scoring_func=config.scoring_func,
            **weights,
        )
        return Topk(*routes[:2])
