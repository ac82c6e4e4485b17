"""One of vLLM's MoE layers, in moeroute's terms."""

import functools
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.v1.worker import ubatching
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from .. import RouterConfig
from .._api.keywords import Constants, Inputs
from .._engine.spec import Engine, Gate, LayerSpec, OwnRows, Sizes
from . import config
from .config import LOG

VLLM = Engine("vLLM", LOG, dbo_current_ubatch_id)
TRITON_KERNELS = "vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe"
# Models' own routing functions whose rules moeroute has. Both choose by the logits.
_FUNCTIONS: dict[str, dict[str, Any]] = {
    "Llama4MoE.custom_routing_function": {"scoring_func": "sigmoid", "renormalize": False},
    "Gemma4Router.routing_function": {"scoring_func": "softmax", "renormalize": True},
}


def is_linear(module: Any) -> bool:
    return type(module).forward in (ReplicatedLinear.forward, GateLinear.forward)


def gate_of(module: Any, own_forward: Any = None) -> Gate | str:
    """`own_forward` is what the plugin itself has put on it."""
    if not is_linear(module):
        return f"its gate is a {type(module).__name__}"
    if type(module.quant_method).apply is not UnquantizedLinearMethod.apply:
        return f"its gate is computed by {type(module.quant_method).__name__}"
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or vars(module).get("forward") is not own_forward
    ):
        return "other code has hooked its gate"
    bias = None if module.skip_bias_add else module.bias
    return Gate(module.weight.detach(), None if bias is None else bias.detach())


@functools.cache
def _same_slots(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    slots = torch.arange(count, device="cpu")
    return slots[:, None].to(device), torch.ones_like(slots).to(device)


def number_in(layer_name: str) -> int | None:
    number = re.search(r"\.(\d{1,3})\.", layer_name)
    return int(number[1]) if number else None


class VllmSpec(LayerSpec):
    def __init__(self, runner: Any) -> None:
        engine, moe, number = (
            get_current_vllm_config(),
            runner.moe_config,
            number_in(runner.layer_name),
        )
        in_runs = moe.use_ep and engine.parallel_config.expert_placement_strategy == "linear"
        sizes = Sizes(
            moe.num_logical_experts,
            moe.experts_per_token,
            moe.ep_size if in_runs else 0,
            engine.scheduler_config.max_num_batched_tokens,
            moe.is_sequence_parallel,
        )
        micro_batches = max(engine.parallel_config.num_ubatches, 1)
        super().__init__(VLLM, runner.layer_name, number, micro_batches, sizes)
        text_config = getattr(engine.model_config, "hf_text_config", None)
        layers = getattr(text_config, "num_hidden_layers", math.inf)
        self.is_counted = (
            number is not None and number < layers and not re.search("mtp|draft", self.name)
        )
        self.runner, self.router = runner, runner.router
        self.own_gate = runner.gate  # afd-plugin may take it from the runner.
        # A gate that the model calls, and the `forward` that has it wait for the runner's step.
        self.models_gate: Any = None
        self.waiting_forward: Any = None
        # By exact class: a subclass may route in any way.
        self._function = self._setting("custom_routing_function")
        module, name = (
            getattr(self._function, each, "") for each in ("__module__", "__qualname__")
        )
        is_vllms = type(self.router) is CustomRoutingRouter and module.startswith("vllm.")
        self._rules = _FUNCTIONS.get(name) if is_vllms else None
        self.has_known_router = bool(self._rules) or type(self.router) in (
            GroupedTopKRouter,
            FusedTopKRouter,
            FusedTopKBiasRouter,
        )

    def _setting(self, name: str, default: Any = None) -> Any:
        return getattr(self.router, name, default)

    def read_config(self) -> RouterConfig | str:
        if not self.has_known_router:
            return f"its router is a {type(self.router).__name__}"
        experts, groups = (
            self.runner.moe_config.num_logical_experts,
            self._setting("num_expert_group"),
        )
        if self._rules:
            return RouterConfig(
                num_experts=experts, topk=self.router.top_k, select_on_logits=True, **self._rules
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
        if self.runner.routed_experts.quant_method.is_monolithic and not (
            self.experts_name() == "OAITritonMxfp4ExpertsMonolithic"
            and self.fits_triton_kernels()
            and hasattr(sys.modules[TRITON_KERNELS].triton_kernel_moe_forward, "__wrapped__")
        ):
            return "its MoE back end routes inside its own kernel"
        return ""

    def experts_name(self) -> str:
        method = self.runner.routed_experts.quant_method
        return type(method.moe_kernel.fused_experts if method.moe_kernel else method).__name__

    @staticmethod
    def fits_triton_kernels() -> bool:
        """Other releases of it have other tables."""
        return getattr(sys.modules[TRITON_KERNELS], "triton_kernels_version", "") == "3.5.1"

    def why_no_gate(self) -> str:
        """Why the runner's step cannot be given a gate of moeroute's, if so."""
        runner = self.runner
        if runner.gate is None and self.models_gate is None:
            return "the model computes its logits itself"
        if type(runner)._forward_impl is not MoERunner._forward_impl:
            return f"its runner, a {type(runner).__name__}, has a step of its own"
        if runner._fse_fuse_gate:
            return "its gate is fused with that of its shared experts"
        return "its logits go to a top-k of vLLM's" if self.why_no_topk() else ""

    def gate(self) -> Gate | str:
        return self.why_no_gate() or gate_of(
            self.models_gate or self.runner.gate, self.waiting_forward
        )

    def bias(self) -> Tensor | None:
        bias = self._setting("e_score_correction_bias")
        return None if bias is None or self.config.hash_routing else bias.detach().float()

    def tables(self) -> Constants:
        if self._rules and hasattr(self._function, "__self__"):  # Gemma 4.
            return {"expert_scale": self._function.__self__.per_expert_scale.detach()}
        if not self.config.hash_routing:
            return {}
        return {"tid2eid": self.router._hash_indices_table.detach()}

    def placement(self) -> dict[str, Any]:
        """The options of a route that maps to physical experts, if none needs the logical ones."""
        state = self.router.eplb_state
        if state is None or self.router.capture_fn is not None or self.config.hash_routing:
            return {}
        return {
            "logical_to_physical_map": state.logical_to_physical_map,
            "logical_replica_count": state.logical_replica_count,
            "num_physical_experts": len(state.expert_load_view),
        }

    def record_load(self, physical_ids: Tensor) -> None:
        """With vLLM's own kernel, whose map here leaves the ids as they are."""
        state = self.router.eplb_state
        base_router.eplb_map_to_physical_and_record(
            physical_ids,
            state.expert_load_view,
            *_same_slots(len(state.expert_load_view), physical_ids.device),
            state.should_record_tensor,
            state.num_unpadded_tokens_tensors[dbo_current_ubatch_id()],
        )

    def own_rows(self, rows: int) -> OwnRows:
        """Tensor-parallel ranks route the same tokens, or each a shard, and may gather others'."""
        moe, first, rank = self.runner.moe_config, 0, get_tensor_model_parallel_rank()
        shards = moe.sp_size if moe.is_sequence_parallel else 1
        if self.runner.do_naive_dispatch_combine:
            ranks = get_forward_context().dp_metadata
            sizes = ranks.local_sizes if ranks else [rows // shards] * shards
            place = moe.dp_rank * shards + rank % shards
            first, rows = sum(sizes[:place]), sizes[place]
        # Without it, a step's first micro-batch stands for all of them.
        offset = getattr(ubatching, "dbo_current_ubatch_token_offset", None)
        if rank >= shards or (offset is None and dbo_current_ubatch_id() and not config.afd()):
            rows = 0
        return OwnRows(first, rows, rank * rows + (offset() if offset else 0))

    def placement_of(self, layers: Sequence[LayerSpec]) -> Callable[[], Tensor] | None:
        state = getattr(self.runner, "_moeroute_eplb", None)
        if state is None:
            return None
        names = [each.layer_name for each in state.model.moe_layers]
        rows = state.physical_to_logical_map.new_tensor([names.index(each.name) for each in layers])
        return lambda: state.physical_to_logical_map.index_select(0, rows)

    def inputs(self, tokens: int, input_ids: Tensor | None) -> Inputs:
        masks = self._setting("masks_padding", False)  # Later releases give padding ids of -1.
        return {
            "is_padding": base_router.get_moe_padding_mask(tokens) if masks else None,
            "input_ids": input_ids if self._setting("_hash_indices_table") is not None else None,
        }
