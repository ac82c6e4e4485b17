"""Several attention processes and one FFN process run MoE layers, joined by a merged lane.

    python afd.py [--attention 6] [--embed]

Each attention process computes its tokens' gate, submits the logits and sends its hidden states
on. The server routes and aligns all of them while those are on their way, so the FFN process waits
little before its expert GEMMs. Here pipes carry the hidden states, in place of NCCL.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch
from expert_gemm import BLOCK, CONFIG, EXPERTS, HIDDEN, grouped_layer
from torch import Tensor

import moeroute

LAYERS = 4
ROWS = (16, 0, 5, 32, 1, 9)  # Each attention process's tokens in its first step.
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


def random(seed: int, *shape: int) -> Tensor:
    """The same in every process."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def rows_of(source: int, step: int) -> int:
    return ROWS[(source + step) % len(ROWS)]


class Layer:
    def __init__(self, number: int) -> None:
        self.gate = random(3 * number, HIDDEN, EXPERTS) / HIDDEN**0.5
        self.bias = random(3 * number + 1, EXPERTS) / 10
        self.experts = random(3 * number + 2, EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5

    def attend(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states after self-attention, and their logits."""
        hidden = hidden + (hidden @ hidden.T / HIDDEN).softmax(-1) @ hidden
        hidden = torch.nn.functional.layer_norm(hidden, (HIDDEN,))
        return hidden, hidden @ self.gate


def tokens_of(source: int, step: int) -> Tensor:
    return random(1000 * (step + 1) + source, rows_of(source, step), HIDDEN)


def attention(source: int, steps: int, address: str, ticket: str, ffn: Connection) -> None:
    layers = [Layer(number) for number in range(LAYERS)]
    with moeroute.connect(address) as router, router.join(ticket) as lane:
        for step in range(steps):
            hidden = tokens_of(source, step)
            for layer in layers:
                hidden, logits = layer.attend(hidden)
                lane.submit(logits)
                ffn.send(hidden.cpu().numpy())
                hidden = hidden + torch.from_numpy(ffn.recv()).to(DEVICE)
            ffn.send(hidden.cpu().numpy())


def single_process(layers: list[Layer], sources: int, step: int) -> list[Tensor]:
    batches = [tokens_of(source, step) for source in range(sources)]
    for layer in layers:
        attended, logits = zip(*map(layer.attend, batches), strict=True)
        hidden = torch.cat(attended)
        routes = moeroute.local().route(CONFIG, torch.cat(logits), layer.bias, block_size=BLOCK)
        hidden = hidden + grouped_layer(hidden, layer.experts, routes)
        batches = list(hidden.split([len(batch) for batch in batches]))
    return batches


def timed(call: Callable[[], moeroute.Routes], times: list[float]) -> moeroute.Routes:
    """Notes for how many microseconds `call` holds up the stream, or on the CPU this thread."""
    if DEVICE == "cpu":
        begun = time.perf_counter()
        routes = call()
        times.append(1e6 * (time.perf_counter() - begun))
        return routes
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1_000_000)  # So that the host is ahead of the stream, as it is in a graph.
    start.record()
    routes = call()
    stop.record()
    stop.synchronize()
    times.append(1000 * start.elapsed_time(stop))
    return routes


def as_torch(routes: moeroute.Routes) -> moeroute.Routes:
    """A merged lane on the CPU gives NumPy arrays."""
    given = {name: array for name, array in vars(routes).items() if array is not None}
    return moeroute.Routes(**{name: torch.as_tensor(array) for name, array in given.items()})


def ffn(router: moeroute.Router, address: str, sources: int, steps: int) -> None:
    layers = [Layer(number) for number in range(LAYERS)]
    plans = [router.plan(CONFIG, layer.bias, block_size=BLOCK) for layer in layers]
    lane = router.lane(plans, max_tokens=max(ROWS), device=DEVICE, sources=sources, timeout_ms=1000)
    spawn = multiprocessing.get_context("spawn")
    pipes, workers = [], []
    for source in range(sources):
        own, theirs = spawn.Pipe()
        arguments = (source, steps, address, lane.ticket(source), theirs)
        workers.append(spawn.Process(target=attention, args=arguments, daemon=True))
        workers[-1].start()
        theirs.close()
        pipes.append(own)

    def receive() -> list[Tensor]:
        return [torch.from_numpy(pipe.recv()).to(DEVICE) for pipe in pipes]

    exposed: list[float] = []
    for step in range(steps):
        rows = [rows_of(source, step) for source in range(sources)]
        for layer, plan in zip(layers, plans, strict=True):
            lane.expect(plan, rows)
            hidden = torch.cat(receive())
            outputs = grouped_layer(hidden, layer.experts, as_torch(timed(lane.wait, exposed)))
            for pipe, part in zip(pipes, outputs.cpu().split(rows), strict=True):
                pipe.send(part.numpy())
        torch.testing.assert_close(receive(), single_process(layers, sources, step), atol=0, rtol=0)
    for worker in workers:
        worker.join()

    local: list[float] = []
    own_plan = moeroute.local().plan(CONFIG, layers[0].bias, block_size=BLOCK)
    logits = hidden @ layers[0].gate
    for _ in exposed:
        timed(lambda: own_plan.route(logits), local)
    stats = lane.stats()
    print(
        f"On {DEVICE}, {sources} attention processes and one FFN process match the single-process "
        f"model.\nThe server's {stats.server_device} routed {stats.served} of {len(exposed)} "
        f"layers. Routing left exposed on the FFN side: {statistics.median(exposed):.1f} us a "
        f"layer, against {statistics.median(local):.1f} us for a local call."
    )


def serve(address: str, parent: Connection) -> None:
    with moeroute.serve(address):
        parent.send("ready")
        parent.poll(None)


@contextlib.contextmanager
def server_process(address: str) -> Iterator[None]:
    """Stands for `moeroute serve`."""
    own, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(address, theirs))
    process.start()
    theirs.close()
    with own:
        own.recv()
        yield
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description="Attention/FFN disaggregation with a merged lane.")
    parser.add_argument("--attention", type=int, default=2, help="how many attention processes")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--embed", action="store_true", help="serve from the FFN process")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/server.sock"
        with (
            moeroute.serve(address) if options.embed else server_process(address),
            moeroute.connect(address) as router,
        ):
            ffn(router, address, options.attention, options.steps)


if __name__ == "__main__":
    main()
