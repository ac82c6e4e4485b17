"""Runs one MoE block of a benchmark's model on a GPU in several ways, for test_back_ends.py."""

import functools
import json
import sys
from pathlib import Path

import sglang_blocks
import torch
from sglang_blocks import captured, error

from moeroute._engine.layer import Layer
from moeroute._engine.settings import Settings
from moeroute._engine.shadow_mode import ShadowLayer


@torch.inference_mode()
def compare(options):
    model = sglang_blocks.Model(options, 1)
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    def run(hidden, *leave):
        for layer in Layer.by_name.values():
            layer.settings = Settings(layer.settings.mode, leave=frozenset(leave))
        return model.blocks[0](hidden.clone())

    def padded(hidden):
        live = torch.tensor(5, dtype=torch.int32, device="cuda")
        with forward_context(ForwardContext(None, lambda: live)):
            return run(hidden)[:5]

    batches = [model.tokens(count) for count in (1, 16, 128, 4096)]
    stocks = [run(each) for each in batches]
    model.adopt("local")
    (layer,) = Layer.by_name.values()
    found = {"steps": []}
    for hidden, stock in zip(batches, stocks, strict=True):
        without_rounding = run(hidden, "gate", "quantize")
        runs = [run(hidden) for _ in range(3)]
        graph, replayed = captured(functools.partial(run, hidden))
        graph.replay()
        graph.replay()
        # A few tokens have other experts: those that tie, and with our gate those that are rounded.
        found["steps"].append(
            {
                "error_between_runs": max(
                    error(each, runs[0]).max().item() for each in [*runs, replayed]
                ),
                "error_with_their_rounding": error(without_rounding, stock).quantile(0.9).item(),
                "error": error(runs[0], stock).median().item(),
            }
        )
    found["report"] = layer.report()
    # The top-k's call has been making this size's alignment, which padding makes void.
    run(batches[1])
    found["error_with_padding"] = error(padded(batches[1]), run(batches[1])[:5]).max().item()
    layer.__class__ = ShadowLayer
    layer.__init__(layer.spec, Settings("shadow"))
    for hidden in batches:
        run(hidden)
    return found | {"shadow": layer.report()}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(
        json.dumps(compare(sglang_blocks.parser().parse_args(sys.argv[2:])))
    )
