"""The advice in words and commands, for the terminal and the page alike."""

import json
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from .._files.loads import Load
from .._files.models import Model
from .costs import Costs
from .simulation import Choice, Drift, Row

_FEWEST_ROUTES = 100  # Of the mean expert. With these its load is known to a tenth.
_LITTLE = 0.02
LEFT_OUT = (
    "The times are a MoE layer's experts on its slowest rank, and leave out the exchange between "
    "ranks and attention. Tokens are drawn singly, so real batches may be less even."
)


class Setting(NamedTuple):
    loads: Sequence[Load]
    model: Model
    costs: Costs
    load_flags: list[str]  # Those that the user gave, to give to `moeroute balance` too.

    def summary(self) -> list[str]:
        model, costs = self.model, self.costs
        return [
            *(f"{each.source} is {each.describe()}." for each in self.loads),
            f"The model has {len(model.moe_layers)} MoE layers of {model.experts} experts, top-"
            f"{model.topk}. An expert has {model.expert_bytes / 1e6:.1f} MB of "
            f"{model.weight_bits}-bit weights.",
            f"A rank takes {costs.fixed:.0f} us, {costs.read:.3g} more for each slot that has a "
            "route, "
            f"and {costs.route:.3g} for each route.",
        ]

    def warnings(self) -> list[str]:
        found = []
        enough = _FEWEST_ROUTES * self.model.experts // self.model.topk
        for each in self.loads:
            if each.tokens is None:
                found.append(
                    f"{each.source} has no counts, so its noise is not known, and a placement may "
                    "gain less."
                )
            elif each.tokens < enough:
                found.append(
                    f"{each.source} is too little load to tell: it has {each.tokens:,} tokens, and "
                    f"should have {enough:,}."
                )
            if absent := len(self.model.moe_layers) - len(each.busy):
                found.append(
                    f"{each.source} has no routes in {absent} of the MoE layers, which are left "
                    "out."
                )
        return found

    def commands(self, choice: Choice) -> dict[str, list[str]]:
        """By engine."""
        ranks = str(choice.ep_size)
        vllm = ["vllm", "serve", "MODEL", "--data-parallel-size", ranks, "--enable-expert-parallel"]
        sglang = [
            "sglang",
            "serve",
            "--model-path",
            "MODEL",
            "--tp-size",
            ranks,
            "--ep-size",
            ranks,
        ]
        if not choice.placed:
            return {"vLLM": [shlex.join(vllm)], "SGLang": [shlex.join(sglang)]}
        vllm += [
            "--enable-eplb",
            "--eplb-config",
            json.dumps({"num_redundant_experts": choice.spare}),
        ]
        sglang += [
            "--ep-num-redundant-experts",
            str(choice.spare),
            "--init-expert-location",
            "placement.json",
        ]
        balance = ["moeroute", "balance", *self.load_flags, "--ep-size", ranks]
        balance += [
            "--num-physical-experts",
            str(self.model.experts + choice.spare),
            "--out",
            "placement.json",
        ]
        return {
            "vLLM": [f"MOEROUTE_EPLB=1 {shlex.join(vllm)}"],
            "SGLang": [shlex.join(balance), shlex.join(sglang)],
        }


def best_of(cell: Sequence[Row]) -> Row:
    return next(row for row in cell if row.best)


def verdict(cell: Sequence[Row]) -> str:
    best = best_of(cell)
    if not best.placed:
        return "Leave the experts in order."
    text = (
        f"Best is {best.name}, {cell[0].microseconds / best.microseconds:.2f} times as quick as in "
        "order."
    )
    simplest = next(row for row in cell if row.microseconds <= (1 + _LITTLE) * best.microseconds)
    return (
        text if simplest is best else f"{text} But {simplest.name} is within {_LITTLE:.0%} of it."
    )


def drift(each: Drift) -> str:
    return (
        f"{each.ep_size} ranks, {each.tokens:,} tokens, {each.spare} spare: {each.fresh:.0f} us "
        "with a "
        f"load's own placement, {each.stale:.0f} with another's "
        f"({each.stale / each.fresh - 1:+.0%}) and "
        f"{each.in_order:.0f} in order. Rebalancing "
        f"{'pays' if each.rebalancing_pays else 'does not pay'}."
    )
