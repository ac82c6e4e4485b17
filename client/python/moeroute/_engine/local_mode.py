"""Local mode: every stage in the worker, and all before the experts in one call where it can be."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._api.keywords import Inputs
from .layer import Layer, Stock
from .load import Load
from .logits import LazyLogits
from .settings import STAGES, Settings
from .spec import Gate, LayerSpec
from .step import Request, Routed, Step

_MOST_BATCH_SIZES = 1024


class LocalLayer(Layer):
    stages = STAGES

    def __init__(self, spec: LayerSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        # What its experts last asked for, by batch size and micro-batch. That depends on tuning
        # that differs by release, GPU and back end. An engine runs a batch size before it captures
        # it, so its graphs get the single call.
        self._requests: dict[tuple[int, int], Request] = {}

    def request(self, tokens: int, micro_batch: int) -> Request:
        return self._requests.get((tokens, micro_batch), Request())

    def usable_gate(self, hidden_states: Tensor) -> Gate | None:
        gate = self.spec.gate() if self.may_take("topk") else "its top-k is left"
        reason = gate if isinstance(gate, str) else gate.why_unsupported(hidden_states)
        return gate if self.takes("gate", reason) and isinstance(gate, Gate) else None

    def gate(self, step: Step, hidden_states: Tensor) -> Tensor | None:
        gate = self.usable_gate(hidden_states)
        return None if gate is None else LazyLogits.of(hidden_states, gate)

    def _topk(
        self, step: Step, logits: Tensor, inputs: Inputs, stock: Stock
    ) -> tuple[Tensor, Tensor]:
        step.num_experts = step.options.get("num_physical_experts", self.spec.config.num_experts)
        step.num_experts += step.options.get("num_shared_experts", 0)
        if step.routed is None:
            if self.spec.config.hash_routing:
                return super()._topk(step, logits, inputs, stock)
            if isinstance(logits, LazyLogits) and logits.pending():
                step.hidden_states = logits.hidden_states
            tokens = logits.shape[0]
            request = self.request(tokens, self.spec.engine.micro_batch())
            request = request.feasible(has_states=step.hidden_states is not None)
            with torch.inference_mode(False):  # For `Routed`.
                options = request.options() | step.options
                options["ids_into"] = self._room_for_ids(step, tokens)
                if request.blocks:
                    states = logits if step.hidden_states is None else step.hidden_states
                    options |= request.blocks.room(states.device)
                outputs = self._route(logits, inputs, **options)
            step.routed = Routed(dict(zip(ops._ROUTED, outputs, strict=True)), request)
        return step.routed.weights, step.routed.ids

    def _room_for_ids(self, step: Step, tokens: int) -> Tensor | None:
        own = self._own_rows(step, tokens)
        room = Load.current.room(self.spec, own) if own and Load.current else None
        dtype = getattr(torch, step.options.get("ids_dtype", "int32"))
        return room if room is not None and (len(room), room.dtype) == (tokens, dtype) else None

    def finish(self, step: Step) -> None:
        if step.routed:
            if len(self._requests) >= _MOST_BATCH_SIZES:
                self._requests.clear()
            self._requests[len(step.routed.ids), self.spec.engine.micro_batch()] = step.asked
        if step.owes_rows:
            raise RuntimeError(
                f"the experts of {self.spec.name} must permute their rows, as at the last step of "
                "this size, but did not; set MOEROUTE_LEAVE=quantize"
            )
        super().finish(step)

    def report(self) -> dict[str, Any]:
        unreached = {each: "no step has reached it" for each in self.stages if each != "quantize"}
        reasons = unreached | self.reasons
        return super().report() | {
            "taken": [stage for stage in self.stages if reasons.get(stage) == ""],
            "left": {stage: reason for stage, reason in reasons.items() if reason},
        }
