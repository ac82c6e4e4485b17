"""Counts the tokens whose experts change with the batch size, under vLLM's gate and moeroute's.

    python bench/vllm_gate.py --model deepseek

vLLM builds a layer of the model, with its batch-invariant mode off. The same random tokens go
through that layer's gate one at a time, and then in larger batches. Both gates are followed by the
same top-k, so only the logits can make a difference.
"""

from collections.abc import Callable
from typing import Any

import torch
import vllm_engine
from torch import Tensor

import moeroute
from moeroute import ops

BATCHES = (2, 16, 17, 64, 128, 1024, 4096)  # vLLM has special gates for up to 16 tokens.


def changes(
    gate: Callable[[Tensor], Tensor], choose: Callable[[Tensor], Tensor], hidden: Tensor
) -> list[tuple[int, int]]:
    """For each batch size, how many tokens have other logits than alone, and other experts."""

    def logits_in(batch: int) -> Tensor:
        return torch.cat([gate(rows) for rows in hidden.split(batch)])

    def rows_changed(left: Tensor, right: Tensor) -> int:
        return int((left != right).any(-1).sum())

    alone = logits_in(1)
    return [
        (rows_changed(logits, alone), rows_changed(choose(logits), choose(alone)))
        for logits in map(logits_in, BATCHES)
    ]


@torch.inference_mode()
def compare(model: torch.nn.Module, config: moeroute.RouterConfig, tokens: int) -> list[str]:
    gate: Any = next(each for name, each in model.named_modules() if name.endswith(".gate"))
    weight, bias = gate.weight.detach(), getattr(gate, "e_score_correction_bias", None)
    hidden = torch.randn(tokens, weight.shape[1], dtype=weight.dtype, device=weight.device)

    def choose(logits: Tensor) -> Tensor:
        ids: Tensor = (
            moeroute.local().route(config, logits, None if bias is None else bias.data).ids
        )
        return ids.sort().values

    theirs = changes(lambda rows: gate(rows)[0], choose, hidden)
    ours = changes(lambda rows: ops.gate(rows, weight), choose, hidden)
    return [
        f"{'':6}{'vLLM':>18}{'moeroute':>18}",
        f"{'batch':>6}" + f"{'logits':>9}{'experts':>9}" * 2,
        *(
            f"{batch:6}" + "".join(f"{count:9}" for count in (*left, *right))
            for batch, left, right in zip(BATCHES, theirs, ours, strict=True)
        ),
    ]


def main() -> None:
    parser = vllm_engine.parser(__doc__)
    parser.add_argument("--tokens", type=vllm_engine.positive, default=65_536)
    options = parser.parse_args()
    options.config = {"num_hidden_layers": 1, **options.config}
    engine = vllm_engine.Engine(options, "stock", 1, enforce_eager=True, compilation_config=None)
    config = moeroute.RouterConfig.from_file(engine.llm.model_config.model)
    (lines,) = engine.llm.apply_model(lambda model: compare(model, config, options.tokens))
    print(f"{engine.describe()}: of {options.tokens} tokens, those that differ from a batch of 1")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
