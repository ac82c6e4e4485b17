"""What the modes share. A plain `Layer` leaves every stage but the top-k to the engine.

Each stage's method has the engine's own way as its last argument.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from .. import ops
from .._api.keywords import Inputs
from .._api.results import Alignment, Permuted, Quantized, Topk
from . import likeness
from .load import Load
from .logits import LazyLogits
from .ragged import Ragged
from .settings import Settings
from .spec import LayerSpec, OwnRows
from .step import Blocks, Quantization, Step, Sum

Result = TypeVar("Result")
Stock = Callable[[], tuple[Tensor, Tensor]]  # The engine's top-k, for its weights and ids.
_ASKED = "MOEROUTE_LEAVE names it"


class Layer:
    by_name: ClassVar["weakref.WeakValueDictionary[str, Layer]"] = weakref.WeakValueDictionary()
    stages: ClassVar[tuple[str, ...]] = ("topk",)  # Those that the mode takes, where it can.
    _has_warned_of_load: ClassVar[bool] = False

    def __init__(self, spec: LayerSpec, settings: Settings) -> None:
        self.spec, self.settings = spec, settings
        self.reasons: dict[str, str] = {}  # By stage: why it is the engine's, or "" if it is ours.
        self._logged: set[tuple[str, str]] = set()
        self._has_run = self._is_announced = False
        self.by_name[spec.name] = self

    def note(self, stage: str, reason: str = "") -> None:
        """Records that a stage was taken, or why not. Each reason is logged once."""
        if stage in self.settings.leave:
            reason = _ASKED
        if self.reasons.get(stage) == reason or stage not in self.stages:
            return
        is_new = not any((stage, reason) in each._logged for each in self.by_name.values())
        if is_new and reason not in ("", _ASKED):
            self._logged.add((stage, reason))
            self.spec.engine.log.warning(
                "moeroute leaves the %s of %s, and of layers like it, to %s: %s",
                stage,
                self.spec.name,
                self.spec.engine.name,
                reason,
            )
        self.reasons[stage] = reason

    def note_unreached(self, experts_name: Callable[[], str]) -> None:
        """After the experts, which may have called none of the functions that are wrapped."""
        for stage in ("alignment", "combine"):
            if stage in self.stages and stage not in self.reasons:
                self.note(stage, f"its experts ({experts_name()}) have one of their own")

    def may_take(self, stage: str) -> bool:
        return stage in self.stages and stage not in self.settings.leave

    def takes(self, stage: str, why_not: str = "") -> bool:
        """At a step, which the report then tells of."""
        self.note(stage, why_not)
        return self.may_take(stage) and not why_not

    def gate(self, step: Step, hidden_states: Tensor) -> Tensor | None:
        """The logits, or None if the engine is to compute them."""
        return None

    def topk(
        self, step: Step, logits: Tensor, inputs: Inputs, stock: Stock
    ) -> tuple[Tensor, Tensor]:
        step.router_called = True
        takes = self.takes("topk", self.spec.why_unsupported)
        weights, ids = self._topk(step, logits, inputs, stock) if takes else stock()
        self.note_ids(step, ids)
        return weights, ids

    def _own_rows(self, step: Step, rows: int) -> OwnRows | None:
        if Load.current is None or step.first_token is None or not self.spec.is_counted:
            return None
        own = self.spec.own_rows(rows)
        return own._replace(first_token=own.first_token + step.first_token)

    def note_ids(self, step: Step, ids: Tensor) -> None:
        """For the load. An engine that maps them to slots calls this again."""
        if own := self._own_rows(step, len(ids)):
            step.counted = ids, own

    def record_load(self, step: Step) -> None:
        if Load.current is None or not self.spec.is_counted:
            return
        if step.counted is None:
            if not Layer._has_warned_of_load:
                Layer._has_warned_of_load = True
                self.spec.engine.log.warning(
                    "moeroute cannot count the load of %s, and of layers like it: their experts "
                    "route inside their own kernel",
                    self.spec.name,
                )
            self.spec.is_counted = False
        elif step.counted[1].rows:
            Load.current.record(
                self.spec, *step.counted, (each.spec for each in self.by_name.values())
            )

    def _topk(
        self, step: Step, logits: Tensor, inputs: Inputs, stock: Stock
    ) -> tuple[Tensor, Tensor]:
        return Topk(*self._route(logits, inputs)[:2])

    def quantize(
        self, step: Step, states: Tensor, how: Quantization, stock: Callable[[], Quantized]
    ) -> Quantized:
        same = functools.partial(likeness.quantized, states)
        return self._run("quantize", lambda: step.quantize(states, how), stock, same)

    def align(
        self, step: Step, ids: Tensor, blocks: Blocks, stock: Callable[[], Alignment]
    ) -> Alignment:
        same = functools.partial(likeness.aligned, ids.numel(), blocks.size)
        return self._run("alignment", lambda: step.align(ids, blocks), stock, same)

    def permute(
        self,
        step: Step,
        given: Quantized,
        ids: Tensor,
        blocks: Blocks,
        into: Tensor | None,
        stock: Callable[[], Permuted],
    ) -> Permuted:
        def ours() -> Permuted:
            return step.permute(given, ids, blocks, None if into is None else self._room(into))

        return self._run("alignment", ours, stock, likeness.permuted)

    def ragged(
        self, step: Step, routes: Topk, blocks: Blocks, stock: Callable[[], Ragged]
    ) -> Ragged:
        def ours() -> Ragged:
            return Ragged.of(step.tables(routes.ids, blocks), routes.weights)

        return self._run("alignment", ours, stock, likeness.ragged)

    def combine(self, step: Step, terms: Sum, output: Tensor, stock: Callable[[], Any]) -> None:
        if step.sum_waits and self.takes("combine"):
            step.sum, step.sum_waits = terms, False
            return

        def theirs() -> Tensor:
            stock()
            return output

        self._run("combine", lambda: terms.write(self._room(output)), theirs, likeness.summed)

    def _run(
        self,
        stage: str,
        ours: Callable[[], Result],
        stock: Callable[[], Result],
        same: Callable[..., Tensor],
    ) -> Result:
        return ours() if self.takes(stage) else stock()

    def _room(self, output: Tensor) -> Tensor:
        """Where moeroute writes what the engine wants in `output`."""
        return output

    def finish(self, step: Step) -> None:
        """After the experts."""
        if self._is_announced:
            return
        # A layer that never runs must not hold the line back.
        again, self._has_run = self._has_run, True
        layers = [each for each in self.by_name.values() if not each._is_announced]
        if again or all(each._has_run for each in layers):
            self._announce([each for each in layers if each._has_run])

    def _announce(self, layers: list["Layer"]) -> None:
        def counted(taken: bool) -> str:
            counts = {
                stage: sum(
                    stage in each.reasons and taken != bool(each.reasons[stage]) for each in layers
                )
                for stage in self.stages
            }
            names = [
                stage if count == len(layers) else f"{stage} (in {count})"
                for stage, count in counts.items()
                if count
            ]
            return ", ".join(names) or "nothing"

        for each in layers:
            each._is_announced = True
        self.spec.engine.log.info(
            "moeroute, in %s mode, has taken of %d MoE layers: %s. It has left to %s: %s.",
            self.settings.mode,
            len(layers),
            counted(True),
            self.spec.engine.name,
            counted(False),
        )

    def refresh(self) -> None:
        """After a reload of the weights."""

    def report(self) -> dict[str, Any]:
        reason = self.reasons.get("topk")
        return {"not_served": reason} if reason else {}

    def _route(self, logits: Tensor, inputs: Inputs, **options: Any) -> tuple[Tensor, ...]:
        """The outputs of `ops._inference_route`. A hash layer has two, and takes no options.

        The ops take less of the host's time than a Router.
        """
        config, mask, tables = self.spec.config, inputs.get("is_padding"), self.spec.tables()
        outputs: tuple[Tensor, ...]
        if config.hash_routing:
            outputs = ops.topk_hash(
                logits,
                inputs["input_ids"],
                tables["tid2eid"],
                mask,
                renormalize=config.renormalize,
                routed_scaling_factor=config.routed_scaling_factor,
            )
            return outputs
        if isinstance(logits, LazyLogits) and logits.pending():
            options["hidden_states"] = logits.hidden_states
            options["gate_weight"], options["gate_bias"] = logits.gate
        outputs = ops._inference_route(
            None if "gate_weight" in options else logits,
            self.spec.bias(),
            mask,
            topk=config.topk,
            num_expert_group=config.num_expert_group,
            topk_group=config.topk_group,
            scoring_func=config.scoring_func,
            renormalize=config.renormalize,
            routed_scaling_factor=config.routed_scaling_factor,
            select_on_logits=config.select_on_logits,
            **tables,
            **options,
        )
        return outputs


def report() -> dict[str, dict[str, Any]]:
    """By layer, in this process: which stages moeroute runs, why not the others, and its counts."""
    return {name: layer.report() for name, layer in Layer.by_name.items()}
