"""One of vLLM's MoE layers, in moeroute's terms."""

import re
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from .. import RouterConfig
from .._api.keywords import Constants, Inputs
from .._engine.spec import Engine, Gate, LayerSpec
from .config import LOG

VLLM = Engine("vLLM", LOG, dbo_current_ubatch_id)


def gate_of(module: Any) -> Gate | str:
    if type(module).forward not in (ReplicatedLinear.forward, GateLinear.forward):
        return f"its gate is a {type(module).__name__}"
    if type(module.quant_method).apply is not UnquantizedLinearMethod.apply:
        return f"its gate is computed by {type(module.quant_method).__name__}"
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return "other code has hooked its gate"
    bias = None if module.skip_bias_add else module.bias
    return Gate(module.weight.detach(), None if bias is None else bias.detach())


class VllmSpec(LayerSpec):
    def __init__(self, runner: Any) -> None:
        number = re.search(r"\.(\d{1,3})\.", runner.layer_name)
        micro_batches = max(get_current_vllm_config().parallel_config.num_ubatches, 1)
        super().__init__(VLLM, runner.layer_name, int(number[1]) if number else None, micro_batches)
        self.runner, self.router = runner, runner.router
        self.own_gate = runner.gate  # afd-plugin may take it from the runner.
        # By exact class: a subclass may route in any way.
        self.has_stock_router = type(self.router) in (
            GroupedTopKRouter,
            FusedTopKRouter,
            FusedTopKBiasRouter,
        )

    def _setting(self, name: str, default: Any = None) -> Any:
        return getattr(self.router, name, default)

    def read_config(self) -> RouterConfig | str:
        if not self.has_stock_router:
            return f"its router is a {type(self.router).__name__}"
        experts, groups = (
            self.runner.moe_config.num_logical_experts,
            self._setting("num_expert_group"),
        )
        if groups is not None and (groups >= experts or experts % groups != 0):
            return f"its {experts} experts do not form {groups} groups of several"
        if self._setting("num_fused_shared_experts", 0):
            return "its shared experts are fused"
        if self._setting("bias_vl") is not None:
            return "its image tokens have a bias of their own"
        return RouterConfig(
            num_experts=experts,
            topk=self.router.top_k,
            num_expert_group=self._setting("num_expert_group", 1),
            topk_group=self._setting("topk_group", 1),
            scoring_func=self.router.scoring_func,
            renormalize=bool(self.router.renormalize),
            # Not the model's: some layers scale their output instead.
            routed_scaling_factor=self._setting("routed_scaling_factor", 1.0),
            hash_routing=self._setting("_hash_indices_table") is not None,
        )

    def why_no_topk(self) -> str:
        """Why the runner's step will not reach moeroute's top-k, if so."""
        if self.why_unsupported:
            return self.why_unsupported
        if self.runner.router is not self.router:
            return "its router was replaced after it was built"
        # The experts' kernel is chosen only once the weights have loaded.
        if self.runner.routed_experts.quant_method.is_monolithic:
            return "its MoE back end routes inside its own kernel"
        return ""

    def why_no_gate(self) -> str:
        """Why the runner's step cannot be given a gate of moeroute's, if so."""
        runner = self.runner
        if runner.gate is None:
            return "the model computes its logits itself"
        if type(runner)._forward_impl is not MoERunner._forward_impl:
            return f"its runner, a {type(runner).__name__}, has a step of its own"
        if runner._fse_fuse_gate:
            return "its gate is fused with that of its shared experts"
        return "its logits go to a top-k of vLLM's" if self.why_no_topk() else ""

    def gate(self) -> Gate | str:
        return self.why_no_gate() or gate_of(self.runner.gate)

    def bias(self) -> Tensor | None:
        bias = self._setting("e_score_correction_bias")
        return None if bias is None or self.config.hash_routing else bias.detach().float()

    def tables(self) -> Constants:
        if not self.config.hash_routing:
            return {}
        return {"tid2eid": self.router._hash_indices_table.detach()}

    def inputs(self, tokens: int, input_ids: Tensor | None) -> Inputs:
        masks = self._setting("masks_padding", False)  # Later releases give padding ids of -1.
        return {
            "is_padding": base_router.get_moe_padding_mask(tokens) if masks else None,
            "input_ids": input_ids if self._setting("_hash_indices_table") is not None else None,
        }
