"""Runs one MoE block of a benchmark's model in several ways, for test_back_ends.py."""

import json
import sys
from pathlib import Path

import torch
import vllm_engine
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context

from moeroute._engine.layer import Layer
from moeroute._engine.settings import STAGES, Settings
from moeroute._engine.shadow_mode import ShadowLayer


def error(ours, theirs):
    """By token, in proportion."""
    return (ours.float() - theirs.float()).norm(dim=1) / theirs.float().norm(dim=1)


@torch.inference_mode()
def compare(model, config):
    (layer,) = Layer.by_name.values()
    block = model.get_submodule(layer.spec.name.rpartition(".")[0])

    def run(hidden, *leave):
        layer.settings = Settings(layer.settings.mode, leave=frozenset(leave))
        with (
            set_current_vllm_config(config),
            set_forward_context(None, config, num_tokens=len(hidden)),
        ):
            return block(hidden.clone())

    found = {"experts": layer.spec.experts_name(), "steps": []}
    batches = [
        torch.randn(tokens, config.model_config.get_hidden_size(), device="cuda").bfloat16()
        for tokens in (1, 16, 128, 4096)
    ]
    for hidden in batches:
        stock, without_gate = run(hidden, *STAGES), run(hidden, "gate")
        runs = [run(hidden) for _ in range(3)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            runs.append(run(hidden))
        graph.replay()
        # A few tokens have other experts: those that tie, and with our gate those that vLLM rounds.
        found["steps"].append(
            {
                "runs_agree": all(torch.equal(runs[0], each) for each in runs),
                "error_without_our_gate": error(without_gate, stock).quantile(0.9).item(),
                "error_with_our_gate": error(runs[0], stock).median().item(),
                "share_with_other_experts": (error(without_gate, stock) > 0.1)
                .float()
                .mean()
                .item(),
                "share_of_same_bits": (without_gate == stock).float().mean().item(),
            }
        )
    found["taken"] = layer.report()["taken"]
    layer.__class__ = ShadowLayer
    layer.__init__(layer.spec, Settings("shadow"))
    for hidden in batches:
        run(hidden)
    return found | {"shadow": layer.report()}


if __name__ == "__main__":
    options = vllm_engine.parser(__doc__).parse_args(sys.argv[2:])
    options.config["num_hidden_layers"] = 1
    engine = vllm_engine.Engine(options, "local", 1, enforce_eager=True, compilation_config=None)
    (found,) = engine.llm.apply_model(
        lambda model: compare(model, engine.llm.llm_engine.vllm_config)
    )
    Path(sys.argv[1]).write_text(json.dumps(found))
