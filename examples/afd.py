"""A real model with its attention in several processes and its experts in another.

    python afd.py [--model NAME_OR_FOLDER | --random SIZE] [--attention 2] [--steps 24] [--graphs]

This is attention/FFN disaggregation (AFD). At every layer each attention process sends its tokens
through a moeroute exchange. The FFN process gets them all in one tensor, routed and aligned, runs
the experts, and replies. Nothing else passes between them while they generate. Then transformers
runs the whole model in one process, and the tokens must be the same.

The model is one of the granitemoe family, in float32. The default is a download of 2.7 GB.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from granite import BLOCK, DEVICE, SIZES, Cache, Model, experts_layer, next_token
from torch import Tensor

import moeroute

PROMPTS = (
    "The capital of France is",
    "A mixture-of-experts model is a neural network that",
    "def fibonacci(n):",
    "Once upon a time, in a village by the sea,",
)


def repeatable(step: Callable[[], None], graphs: bool) -> Iterator[Callable[[], None]]:
    """The decode steps. With `graphs`, all but the first replay a CUDA graph."""
    yield step
    if graphs:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
    yield from itertools.repeat(graph.replay if graphs else step)


class RemoteExperts(torch.nn.Module):
    """Takes the place of a layer's MoE block. It keeps the gate, and sends the tokens away."""

    def __init__(self, source: moeroute.Source, gate: Tensor, step: Tensor, layer: int) -> None:
        super().__init__()
        self.source, self.step, self.layer = source, step, layer
        self.gate = torch.nn.Parameter(gate)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = hidden[0] @ self.gate.T
        self.source.submit(logits, hidden_states=hidden[0], step=self.step, layer=self.layer)
        output: Tensor = self.source.receive()
        return output[None]


@torch.no_grad()
def attention(
    options: argparse.Namespace, prompt: list[int], address: str, ticket: str, parent: Connection
) -> None:
    torch.set_num_threads(1)
    network = Model(options.model, options.random).load()
    step = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    with moeroute.connect(address) as router, router.join(ticket) as source:
        for number, layer in enumerate(network.model.layers):
            gate = layer.block_sparse_moe.router.weight
            layer.block_sparse_moe = RemoteExperts(source, gate, step, number)
        network.to(DEVICE, torch.float32)
        cache = Cache(len(prompt) + options.steps)
        tokens = torch.tensor(prompt + [0] * options.steps, device=DEVICE)

        def generate(positions: Tensor) -> None:
            tokens[positions[-1:] + 1] = next_token(network, tokens[positions], positions, cache)
            step.add_(1)

        prefill = torch.arange(len(prompt), device=DEVICE)
        parent.send("ready")
        parent.recv()
        generate(prefill)
        decodes = repeatable(lambda: generate(step + len(prompt) - 1), options.graphs)
        for decode in itertools.islice(decodes, options.steps - 1):
            decode()
        source.check()  # On a GPU, a step that has failed gives NaN and cannot raise by itself.
        parent.send(tokens[len(prompt) :].tolist())


def serve_experts(
    options: argparse.Namespace,
    network: Any,
    lane: moeroute.Lane,
    plans: list[moeroute.Plan],
    prompts: list[list[int]],
) -> list[float]:
    """Returns each step's seconds."""
    step = torch.zeros(1, dtype=torch.int64, device=DEVICE)

    def run(rows: list[int]) -> None:
        for layer, plan in zip(network.model.layers, plans, strict=True):
            lane.expect(plan, rows, step=step)
            lane.reply(experts_layer(layer.block_sparse_moe.experts, lane.wait()))
        step.add_(1)

    steps = itertools.chain(
        [lambda: run([len(prompt) for prompt in prompts])],
        repeatable(lambda: run([1] * len(prompts)), options.graphs),
    )
    seconds = []
    for number, one in enumerate(itertools.islice(steps, options.steps), 1):
        begun = time.perf_counter()
        one()
        step.item()  # Waits for the GPU.
        seconds.append(time.perf_counter() - begun)
        if missed := [source for source, count in enumerate(lane.stats().missed_steps) if count]:
            sys.exit(f"Attention processes {missed} missed step {number}.")
        print(f"\rToken {number} of {options.steps}", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    return seconds


@torch.no_grad()
def ffn(options: argparse.Namespace, router: moeroute.Router, address: str) -> None:
    print("Loading the model", file=sys.stderr)
    model = Model(options.model, options.random)
    network = model.load().to(DEVICE, torch.float32)
    texts = list(itertools.islice(itertools.cycle(options.prompt or PROMPTS), options.attention))
    prompts = [model.encode(text) for text in texts]
    plans = [router.plan(model.router_config(), block_size=BLOCK) for _ in network.model.layers]
    lane = router.lane(
        plans,
        max_tokens=max(map(len, prompts)),
        device=DEVICE,
        timeout_ms=10_000,
        source_timeout_ms=60_000,
        sources=len(prompts),
        hidden_size=network.config.hidden_size,
        hidden_dtype=torch.float32,
        reply_timeout_ms=60_000,
    )
    print(f"Starting {len(prompts)} attention processes", file=sys.stderr)
    with lane, contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(child(attention, options, prompt, address, lane.ticket(source)))
            for source, prompt in enumerate(prompts)
        ]
        for worker in workers:
            worker.recv()
        for worker in workers:
            worker.send("go")
        seconds = serve_experts(options, network, lane, plans, prompts)
        results = [worker.recv() for worker in workers]
        stats = lane.stats()

    print("Running the whole model in this process", file=sys.stderr)
    for text, prompt, tokens in zip(texts, prompts, results, strict=True):
        print(f"{text!r} -> {model.decode(tokens)!r}")
        expected = network.generate(
            torch.tensor([prompt], device=DEVICE),
            attention_mask=torch.ones(1, len(prompt), device=DEVICE),
            max_new_tokens=options.steps,
            do_sample=False,
            eos_token_id=None,
        )[0, len(prompt) :].tolist()
        if tokens != expected:
            sys.exit(f"transformers gives {model.decode(expected)!r}.")
    layer_us = 1e6 * statistics.median(seconds[1:] or seconds) / len(plans)
    print(
        f"On {DEVICE}, the tokens of {len(prompts)} attention processes and one FFN process match "
        "the single-process model."
    )
    print(f"A layer took {layer_us:,.0f} us, attention and experts included.")
    if stats.why_slow:
        print(f"It is slow, since {stats.why_slow}.")


@contextlib.contextmanager
def child(target: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """Runs `target` in a new process, with a pipe to this one as its last argument."""
    own, theirs = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=target, args=(*arguments, theirs), daemon=True)
    process.start()
    theirs.close()
    with own:
        yield own
    process.join()


def serve(address: str, parent: Connection) -> None:
    """Stands for `moeroute serve`."""
    with moeroute.serve(address):
        parent.send("ready")
        parent.poll(None)


def main() -> None:
    parser = argparse.ArgumentParser(description="Attention/FFN disaggregation of a real model.")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--random", choices=SIZES, help="random weights, with no download")
    parser.add_argument("--prompt", action="append", help="one for each attention process")
    parser.add_argument("--attention", type=int, default=2, help="how many attention processes")
    parser.add_argument("--steps", type=int, default=24, help="how many tokens to generate")
    parser.add_argument("--graphs", action="store_true", help="decode in CUDA graphs")
    parser.add_argument("--embed", action="store_true", help="serve from the FFN process")
    options = parser.parse_args()
    for name in ("attention", "steps"):
        if (value := getattr(options, name)) < 1:
            parser.error(f"--{name} must be at least 1, got {value}")
    if "" in (options.prompt or ()):
        parser.error("--prompt must have some text, got none")
    if options.graphs and DEVICE == "cpu":
        parser.error("--graphs needs a GPU, and torch sees none")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        address = f"unix:{folder}/server.sock"
        if options.embed:
            stack.enter_context(moeroute.serve(address))
        else:
            stack.enter_context(child(serve, address)).recv()
        ffn(options, stack.enter_context(moeroute.connect(address)), address)


if __name__ == "__main__":
    main()
