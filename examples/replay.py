"""Generates in bfloat16, and trains one step on that text with and without replaying its experts.

    python examples/replay.py             # granite-3.1-1b-a400m-instruct, a download of 2.7 GB.
    python examples/replay.py --random    # A small model of that kind, with random weights.

It needs torch and transformers, and uses a GPU if there is one.
"""

import argparse
import contextlib
from typing import Any

import torch
import transformers
from torch import Tensor

import moeroute.transformers

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "What is 17 times 23? Show your working.",
    "Describe a harbour town at dawn.",
)


def load(random: bool) -> tuple[Any, Tensor, Tensor]:
    """The model, and the prompts with their mask."""
    if random:
        sizes: dict[str, Any] = {
            "hidden_size": 256,
            "intermediate_size": 64,
            "num_hidden_layers": 6,
            "num_attention_heads": 4,
        }
        config = transformers.GraniteMoeConfig(
            **sizes,
            vocab_size=512,
            num_local_experts=32,
            num_experts_per_tok=8,
            initializer_range=0.1,
        )
        prompts = torch.randint(3, 512, (4, 8))
        mask = (torch.arange(8) >= torch.arange(4)[:, None]).long()
        return transformers.GraniteMoeForCausalLM(config).bfloat16(), prompts, mask
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [
        [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": each}]
        for each in PROMPTS
    ]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    return model, batch["input_ids"], batch["attention_mask"]


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(2).gather(2, tokens[..., None])[..., 0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--random", action="store_true")
    parser.add_argument("--tokens", type=int, default=48, help="to generate for each prompt")
    options = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, prompts, mask = load(options.random)
    model, prompts, mask = model.to(device), prompts.to(device), mask.to(device)
    handle, new = moeroute.transformers.use(model), options.tokens

    with handle.record() as inference:
        generated = model.eval().generate(
            prompts,
            attention_mask=mask,
            do_sample=True,
            min_new_tokens=new,
            max_new_tokens=new,
            output_logits=True,
            return_dict_in_generate=True,
        )
    tokens, mask = generated.sequences, torch.nn.functional.pad(mask, (0, new), value=1)
    sampled = log_probabilities(torch.stack(generated.logits, 1), tokens[:, -new:])

    model.train().gradient_checkpointing_enable()
    first = {name: each.clone() for name, each in model.state_dict().items()}
    print("                  other experts   gap in log-probability: mean   largest")
    for name in ("routed afresh", "replayed"):
        model.load_state_dict(first)
        block: Any = (
            handle.replay(inference.ids) if name == "replayed" else contextlib.nullcontext()
        )
        with block as replay, handle.record() as training:
            positions = (mask.cumsum(1) - 1).clamp_min(0)
            logits = model(
                tokens,
                attention_mask=mask,
                position_ids=positions,
                use_cache=False,
                logits_to_keep=new + 1,
            ).logits
        trained = log_probabilities(logits[:, :-1], tokens[:, -new:])
        (-trained.mean()).backward()
        torch.optim.SGD(model.parameters(), 1e-4).step()
        model.zero_grad()

        then, now = (
            each[:, 1 - new :].sort().values for each in (inference.ids, training.ids[:, :-1])
        )
        changed, gap = (then != now).any(3).float().mean(), (trained.detach() - sampled).abs()
        print(f"{name:<18}{changed:13.1%}{gap.mean():31.4f}{gap.max():10.3f}")
    print(f"The model would itself have chosen {replay.agreement:.1%} of the replayed routes.")


if __name__ == "__main__":
    main()
