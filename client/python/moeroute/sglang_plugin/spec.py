"""One of SGLang's MoE blocks, as `_engine` sees it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe import topk as routers
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule
from torch import Tensor

from .. import RouterConfig
from .._engine.spec import Engine, Gate, LayerSpec, Sizes
from .._engine.step import Step
from .config import LOG

_ENGINE = Engine("SGLang", LOG, lambda: 0)
# The blocks that give their logits to nothing but their top-k, and its ids unchanged to their
# experts, with the gate's name and class.
_GATES = {
    "DeepseekV2MoE": ("gate", "MoEGate"),
    "GptOssSparseMoeBlock": ("router", "TinyGemmLinear"),
    "GraniteMoeMoE": ("gate", "ReplicatedLinear"),
    "Qwen3MoeSparseMoeBlock": ("gate", "ReplicatedLinear"),
}


def why_uncounted() -> str:
    """The load is counted where the first rank routes all of a step's tokens, in their order."""
    parallel = get_parallel()
    if parallel.attn_dp_size > 1 or parallel.attn_cp_size > 1:
        return "attention is data-parallel or context-parallel"
    return "" if get_moe_a2a_backend().is_none() else "the experts have an all-to-all back end"


@dataclasses.dataclass(slots=True)
class SglangStep(Step):
    compares: bool = False
    valid_ids: Tensor | None = None  # Those that left the top-k, if each is sure to be an expert's.
    experts_input: Tensor | None = None
    local_experts: int = 0
    # For Marlin: the tokens without and with their padding, and its workspace.
    padded: tuple[Tensor, Tensor] | None = None
    locks: Tensor | None = None


class SglangSpec(LayerSpec):
    def __init__(self, name: str, block: Any, topk: Any) -> None:
        self.block, self.rules = block, topk.topk_config
        self._gate_name, self._gate_class = _GATES.get(type(block).__name__, ("gate", ""))
        self.gate_module = getattr(block, self._gate_name, None)
        weight, schedule = getattr(self.gate_module, "weight", ()), get_schedule()
        sizes = Sizes(
            len(weight),  # Or else the first logits tell.
            self.rules.top_k - self.rules.num_shared_topk_slots,
            get_parallel().moe_ep_size if get_parallel().moe_ep_size > 1 else 0,
            max(schedule.chunked_prefill_size or 0, schedule.max_prefill_tokens),
        )
        super().__init__(_ENGINE, name, topk.layer_id, 1, sizes, not topk.is_draft)

    @property
    def is_known(self) -> bool:
        return bool(self._gate_class)

    def why_not_routed(self) -> str:
        """What can be told before a step."""
        rules = self.rules
        if rules.output_format == routers.TopKOutputFormat.BYPASSED:
            return "its experts route inside their own kernel"
        if rules.custom_routing_function is not None and not rules.use_grouped_topk:
            return "its model has a routing function of its own"
        if self.shared_experts() and not (rules.use_grouped_topk and rules.renormalize):
            return "SGLang's routers differ over the weight of its fused shared experts"
        if rules.fused_gate_packed_ids or rules.sqrtsoftplus_log1p:
            return "its router is DeepSeek-V4.1's"
        if (
            get_exec().moe.ep_dispatch_algorithm == "fake"
            or envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get()
            or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
        ):
            return "its routing is simulated"
        has_bias = rules.correction_bias is not None
        if has_bias and rules.scoring_func == "softmax" and not rules.use_grouped_topk:
            return "SGLang's routers differ over a bias on softmax scores"
        return ""

    def read_config(self) -> RouterConfig | str:
        rules, grouped = self.rules, self.rules.use_grouped_topk
        applied = rules.apply_routed_scaling_factor_on_output
        return self.why_not_routed() or RouterConfig(
            num_experts=self.sizes.experts,
            topk=self.sizes.topk,
            num_expert_group=rules.num_expert_group if grouped else 1,
            topk_group=rules.topk_group if grouped else 1,
            # With groups and a bias, SGLang does not read this setting.
            scoring_func="sigmoid" if grouped and self.bias() is not None else rules.scoring_func,
            renormalize=rules.renormalize,
            routed_scaling_factor=(applied and rules.routed_scaling_factor) or 1.0,
        )

    def gate(self) -> Gate | str:
        module: Any = getattr(self.block, self._gate_name, None)
        method = type(getattr(module, "quant_method", None)).__name__
        if not self.is_known:
            return f"a {type(self.block).__name__} may have other uses for its logits"
        if self.why_unsupported:
            return "its top-k is left"
        if type(module).__name__ != self._gate_class:
            return f"its gate is a {type(module).__name__}"
        if method not in ("NoneType", "UnquantizedLinearMethod"):
            return f"its gate is computed by {method}"
        if getattr(module, "use_intel_amx_backend", False):
            return "its gate's weight has been repacked"
        if module._forward_hooks or module._forward_pre_hooks:
            return "other code has hooked its gate"
        has_images = getattr(module, "e_score_correction_bias_vl", None) is not None
        if has_images or get_moe_a2a_backend().is_megamoe():
            return "another router also reads its logits"
        bias = getattr(module, "bias", None)
        return Gate(module.weight.detach(), None if bias is None else bias.detach())

    def bias(self) -> Tensor | None:
        bias = self.rules.correction_bias
        return None if bias is None else bias.detach().float()

    def shared_experts(self) -> dict[str, Any]:
        """The options for those whose routes the router writes. With a slot on each rank, SGLang
        adds them later."""
        count = self.rules.num_shared_topk_slots
        if not count or routers.has_per_rank_fused_shared_slots(count):
            return {}
        weight = routers.fused_shared_expert_weight(
            routed_scaling_factor=self.rules.routed_scaling_factor,
            fused_in_topk=self.rules.apply_routed_scaling_factor_on_output,
        )
        return {"num_shared_experts": count, "shared_weight": weight}

    def why_experts_unserved(self) -> str:
        if not get_moe_a2a_backend().is_none():
            return "its all-to-all back end lays out the rows"
        has_core = hasattr(getattr(self.block, "experts", None), "run_moe_core")
        return "" if has_core else "its experts are no FusedMoE"

    def experts_name(self) -> str:
        return type(self.block.experts.quant_method).__name__

    def marlin_padding(self) -> int:
        """The columns that its experts add to each token, unless it has them already."""
        method: Any = self.block.experts.quant_method if self.is_known else None
        pads = type(method).__name__ == "Mxfp4MoEMethod" and method.use_marlin
        return int(method.hidden_pad) if pads else 0

    def placement_of(self, layers: Sequence[LayerSpec]) -> Callable[[], Tensor] | None:
        if get_exec().moe.ep_dispatch_algorithm is None:
            return None
        slots = get_global_expert_location_metadata().physical_to_logical_map
        rows = torch.tensor([each.number for each in layers], device=slots.device)
        return lambda: get_global_expert_location_metadata().physical_to_logical_map[rows].long()
