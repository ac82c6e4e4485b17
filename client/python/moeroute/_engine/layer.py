"""What the modes share. A plain `Layer` leaves every stage but the top-k to the engine."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from .. import ops
from .._api.keywords import Inputs
from .._api.results import Topk
from .logits import LazyLogits
from .settings import Settings
from .spec import LayerSpec
from .step import Blocks, Step

# Runs the engine's own top-k, for its weights and ids.
Stock = Callable[[], tuple[Tensor, Tensor]]


class Layer:
    by_name: ClassVar["weakref.WeakValueDictionary[str, Layer]"] = weakref.WeakValueDictionary()
    stages: ClassVar[tuple[str, ...]] = ("topk",)  # Those that the mode takes, where it can.

    def __init__(self, spec: LayerSpec, settings: Settings) -> None:
        self.spec, self.settings = spec, settings
        self.reasons: dict[str, str] = {}  # By stage: why it is the engine's, or "" if it is ours.

        self.by_name[spec.name] = self

    def note(self, stage: str, reason: str = "") -> None:
        """Records that a stage was taken, or why not. Each reason is logged once."""
        if self.reasons.get(stage) == reason:
            return
        if reason and all(each.reasons.get(stage) != reason for each in self.by_name.values()):
            self.spec.engine.log.warning(
                "moeroute leaves the %s of %s, and of layers like it, to %s: %s",
                stage,
                self.spec.name,
                self.spec.engine.name,
                reason,
            )
        self.reasons[stage] = reason

    def gate(self, hidden_states: Tensor) -> Tensor | None:
        """The logits, or None if the engine is to compute them."""
        return None

    def topk(
        self, step: Step, logits: Tensor, inputs: Inputs, stock: Stock
    ) -> tuple[Tensor, Tensor]:
        step.router_called = True
        self.note("topk", self.spec.why_unsupported)
        return stock() if self.spec.why_unsupported else self._topk(step, logits, inputs, stock)

    def _topk(
        self, step: Step, logits: Tensor, inputs: Inputs, stock: Stock
    ) -> tuple[Tensor, Tensor]:
        return Topk(*self._route(logits, inputs)[:2])

    def align(self, step: Step, ids: Tensor, blocks: Blocks) -> tuple[Tensor, ...] | None:
        """The alignment, or None if the engine is to make it."""
        return None

    def finish(self, step: Step) -> None:
        """After the experts."""

    def refresh(self) -> None:
        """After a reload of the weights."""

    def report(self) -> dict[str, Any]:
        reason = self.reasons.get("topk")
        return {"not_served": reason} if reason else {}

    def _route(
        self, logits: Tensor, inputs: Inputs, blocks: Blocks | None = None
    ) -> tuple[Tensor, ...]:
        """Weights, ids and the alignment for `blocks`, which a hash layer must not be given.

        The ops take less of the host's time than a Router.
        """
        config, mask = self.spec.config, inputs.get("is_padding")
        outputs: tuple[Tensor, ...]
        if config.hash_routing:
            outputs = ops.topk_hash(
                logits,
                inputs["input_ids"],
                self.spec.tables()["tid2eid"],
                mask,
                renormalize=config.renormalize,
                routed_scaling_factor=config.routed_scaling_factor,
            )
            return outputs
        operands: tuple[Tensor | None, ...] = ()
        if isinstance(logits, LazyLogits) and logits.pending():
            operands = (logits.hidden_states, *logits.gate)
        outputs = ops._inference_route(
            None if operands else logits,
            self.spec.bias(),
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
