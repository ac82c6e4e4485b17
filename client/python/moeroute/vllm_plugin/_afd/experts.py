"""One MoE layer of an FFN worker, whose routes are prepared before its step."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ... import Lane, Plan, Router, Routes
from .._alignment import Blocks, Prepared
from .._runner import Service

_LARGEST_BLOCK = 256  # Of vLLM's tunings.


class Experts:
    def __init__(self, service: Service, runner: Any, router: Router, dtype: torch.dtype) -> None:
        self.service, self._has_gate = service, runner.gate is not None
        self._experts = service.layer.config().num_experts if not service.layer.obstacle else 0
        # Between data-parallel ranks the alignment follows the exchange of tokens.
        alone = runner.moe_config.dp_size == 1
        self._expert_map = runner.routed_experts.expert_map if alone else None
        self.plan: Plan | None = None
        self._uncounted: list[Tensor] = []
        self.why_local = service.why_not_ahead(runner, dtype)
        if self.why_local:
            return
        gate = service.own_gate
        self.plan = router.plan(
            service.layer.config(),
            service.layer.bias(),
            dtype=dtype if self._has_gate else gate.out_dtype or gate.weight.dtype,
            layer=service.layer.number,
            block_size=_LARGEST_BLOCK,
            map_after=self._expert_map is not None,
            expert_map=self._expert_map,
            **self._gate(),
        )

    def _gate(self) -> dict[str, Any]:
        if not self._has_gate:
            return {}
        gate = self.service.own_gate
        bias = None if gate.bias is None or gate.skip_bias_add else gate.bias.detach()
        return {"gate_weight": gate.weight.detach(), "gate_bias": bias}

    def refresh(self) -> None:
        if self.plan:
            with contextlib.suppress(TimeoutError):  # The lane routes in line meanwhile.
                self.plan.update(bias=self.service.layer.bias(), **self._gate())

    def plan_for(self, in_line: bool) -> Plan | None:
        """None for a step that the layer is to route itself.

        If the lane would only route it `in_line`, the layer does better: it starts its shared
        experts first. But only a plan brings an attention worker's logits.
        """
        return None if in_line and self._has_gate else self.plan

    def blocks(self, tokens: int) -> Blocks | None:
        """What its experts will ask for, if that is known and the plan can give it."""
        blocks = self.service.forecast.blocks((tokens, self._experts))
        if blocks is None or blocks.size > _LARGEST_BLOCK:
            return None
        planned = Blocks(blocks.size, self._experts, self._expert_map, map_after=True)
        return blocks if blocks.same(planned) else None

    def block_size(self, blocks: Blocks | None) -> int | None:
        """For `Lane.expect`. A plan with an expert map must align."""
        if blocks:
            return blocks.size
        return 0 if self._expert_map is None else None

    def take(self, routes: Routes, blocks: Blocks | None) -> Tensor | None:
        """Hands the layer its routes. Gives the logits for a runner that has no gate."""
        hidden_states: Tensor = routes.hidden_states
        if routes.ids is not None:
            alignment = (routes.sorted_token_ids, routes.experts_ids, routes.num_tokens_post_pad)
            self.service.prepared = Prepared(routes.weights, routes.ids, blocks, alignment)
        elif self.plan:
            self.service.on_routed = self._uncounted.append
        if self._has_gate:
            return None
        if self.plan:
            return hidden_states.new_empty(len(hidden_states), self._experts)  # Nothing reads them.
        logits: Tensor = self.service.own_gate(hidden_states)[0]
        return logits

    def count(self, lane: Lane) -> None:
        """Adds the routes that the layer has made itself to the server's load."""
        self.service.on_routed = None
        if self.plan and self._uncounted:
            lane.count(self.plan, self._uncounted.pop())
