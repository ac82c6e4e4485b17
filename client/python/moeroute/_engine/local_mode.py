"""Local mode: the gate, top-k and alignment in the worker, in one call where that can be done."""

from typing import Any

import torch
from torch import Tensor

from .._api.keywords import Inputs
from .layer import Layer, Stock
from .logits import LazyLogits, count_tokens
from .settings import Settings
from .spec import Gate, LayerSpec
from .step import Blocks, Routed, Step

_MOST_BATCH_SIZES = 1024


class LocalLayer(Layer):
    stages = ("gate", "topk", "alignment")

    def __init__(self, spec: LayerSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        # What its experts last asked for at each batch size. The block size, and whether to align
        # at all, depend on tuning that differs by release, GPU and back end. An engine runs a batch
        # size before it captures it, so its graphs get the single call.
        self.blocks_by_tokens: dict[int, Blocks | None] = {}

    def usable_gate(self, hidden_states: Tensor) -> Gate | None:
        gate = self.spec.gate()
        reason = gate if isinstance(gate, str) else gate.why_unsupported(hidden_states)
        self.note("gate", reason)
        return None if reason or isinstance(gate, str) else gate

    def gate(self, hidden_states: Tensor) -> Tensor | None:
        gate = self.usable_gate(hidden_states)
        return None if gate is None else LazyLogits.of(hidden_states, gate)

    def _topk(
        self, step: Step, logits: Tensor, inputs: Inputs, stock: Stock
    ) -> tuple[Tensor, Tensor]:
        if step.routed is None:
            if self.spec.config.hash_routing:
                return super()._topk(step, logits, inputs, stock)
            blocks = self.blocks_by_tokens.get(count_tokens(logits))
            with torch.inference_mode(False):  # For `Routed`.
                weights, ids, *alignment = self._route(logits, inputs, blocks)
            step.routed = Routed(weights, ids, blocks, tuple(alignment))
        return step.routed.weights, step.routed.ids

    def align(self, step: Step, ids: Tensor, blocks: Blocks) -> tuple[Tensor, ...]:
        self.note("alignment")
        routed = step.routed
        if routed and routed.has(ids) and blocks.num_experts == self.spec.config.num_experts:
            step.wanted = blocks
            if routed.blocks and routed.blocks.same(blocks):
                return routed.alignment
        return blocks.align(ids)

    def finish(self, step: Step) -> None:
        if step.routed:
            if len(self.blocks_by_tokens) >= _MOST_BATCH_SIZES:
                self.blocks_by_tokens.clear()
            self.blocks_by_tokens[len(step.routed.ids)] = step.wanted

    def report(self) -> dict[str, Any]:
        reasons = {each: self.reasons.get(each, "no step has reached it") for each in self.stages}
        return super().report() | {
            "taken": [stage for stage, reason in reasons.items() if not reason],
            "left": {stage: reason for stage, reason in reasons.items() if reason},
        }
