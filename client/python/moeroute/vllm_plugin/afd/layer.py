"""One MoE layer of an FFN worker, whose routes are prepared before its step."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import Lane, Plan, Routes, local
from ..._engine.lane_mode import UNCOUNTED, total_stats
from ..._engine.local_mode import LocalLayer
from ..._engine.settings import Settings
from ..._engine.step import Blocks, Request, Routed, Step
from ..spec import VllmSpec

_LARGEST_BLOCK = 256  # Of vLLM's tunings.


class ExchangeLayer(LocalLayer):
    """Until it has a plan, as in an attention worker, it is a local layer."""

    spec: VllmSpec

    def __init__(self, spec: VllmSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.plan: Plan | None = None
        self.why_local = ""
        self.lanes: Sequence[Lane] = ()

    @property
    def has_gate(self) -> bool:
        """Otherwise the attention worker has it."""
        return self.spec.runner.gate is not None

    def make_plan(self, dtype: torch.dtype) -> None:
        """`dtype` is that of its hidden states."""
        self.why_local = self._why_no_plan(dtype)
        if self.why_local:
            return
        runner, gate = self.spec.runner, self.spec.own_gate
        # Between data-parallel ranks the alignment follows the exchange of tokens.
        alone = runner.moe_config.dp_size == 1
        self._expert_map = runner.routed_experts.expert_map if alone else None
        # Each lane gives the server a copy. A connected router's plan would give it one more.
        self.plan = local().plan(
            self.spec.config,
            dtype=dtype if self.has_gate else gate.out_dtype or gate.weight.dtype,
            layer=UNCOUNTED,
            block_size=_LARGEST_BLOCK,
            map_after=self._expert_map is not None,
            expert_map=self._expert_map,
            **self._constants(),
        )

    def _why_no_plan(self, dtype: torch.dtype) -> str:
        runner = self.spec.runner
        if reason := self.spec.why_no_topk():
            return reason
        if self.spec.config.hash_routing:
            return "it routes by the tokens' ids"
        if not self.may_take("topk"):
            return "MOEROUTE_LEAVE names its top-k"
        if runner.do_naive_dispatch_combine or runner.moe_config.pcp_size > 1:
            return "its ranks exchange their logits before they route"
        if self.has_gate and not self.usable_gate(
            torch.empty(0, runner.gate.input_size, dtype=dtype)
        ):
            return self.reasons["gate"]
        return ""

    def _constants(self) -> dict[str, Any]:
        gate = self.spec.gate()
        weights = (
            {} if isinstance(gate, str) else {"gate_weight": gate.weight, "gate_bias": gate.bias}
        )
        return {"bias": self.spec.bias(), **weights}

    def refresh(self) -> None:
        if self.plan:
            with contextlib.suppress(TimeoutError):  # The lane routes in line meanwhile.
                self.plan.update(**self._constants())

    def plan_for(self, in_line: bool) -> Plan | None:
        """None for a step that the layer is to route itself.

        If the lane would only route it `in_line`, the layer does better: it starts its shared
        experts first. But only a plan brings an attention worker's logits.
        """
        return None if in_line and self.has_gate else self.plan

    def blocks(self, tokens: int) -> Blocks | None:
        """What its experts will ask for, if that is known and the plan can give it."""
        blocks = self.request(tokens, 0).blocks or self.request(tokens, 1).blocks
        if blocks is None or blocks.size > _LARGEST_BLOCK or blocks.local_experts:
            return None
        planned = blocks._replace(expert_map=self._expert_map, map_after=True)
        return blocks if blocks.same(planned) else None

    def block_size(self, blocks: Blocks | None) -> int | None:
        """For `Lane.expect`. A plan with an expert map must align."""
        if blocks:
            return blocks.size
        return 0 if self._expert_map is None else None

    def step_for(self, routes: Routes, blocks: Blocks | None) -> Step:
        if routes.ids is None:
            return Step()
        return Step(Routed(vars(routes), Request(blocks)))

    def logits_for(self, hidden_states: Tensor) -> Tensor | None:
        """A runner that has no gate must be given some."""
        if self.has_gate:
            return None
        if self.plan:  # Nothing reads them.
            return hidden_states.new_empty(len(hidden_states), self.spec.config.num_experts)
        logits: Tensor = self.spec.own_gate(hidden_states)[0]
        return logits

    def report(self) -> dict[str, Any]:
        entry = super().report()
        if self.lanes:
            entry["lanes"] = total_stats(self.lanes, "served", "in_line", "fallbacks")
        return entry | ({"why_local": self.why_local} if self.why_local else {})
