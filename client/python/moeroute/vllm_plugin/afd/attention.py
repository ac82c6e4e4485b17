"""An attention worker's end: a source of its FFN worker's lane, for each micro-batch."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from ... import Source, connect
from ..load import Running
from .peers import Peers
from .rendezvous import Json, Worker

_SECONDS_FOR_A_REASON = 2.0  # A lane can tell of a death sooner than the sockets do.


class Attention:
    current: "Attention | None" = None  # A compiled graph can hold no object.

    def __init__(self, ffn: Worker, offer: Json, place: int, device: torch.device) -> None:
        """`place` is its own among that FFN worker's sources."""
        self._ffn, self._place, self._device = ffn, place, device
        with connect(offer["server"]) as router:
            self.sources = [router.join(tickets[place]) for tickets in offer["tickets"]]
        self.step = torch.zeros(1, dtype=torch.int64, device=device)
        self._takes_logits = set(offer["takes_logits"])
        self._steps = 0
        self._failed = False
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._unused = torch.zeros(1, device=device)

    @contextlib.contextmanager
    def forking(self) -> Iterator[None]:
        """In a graph, puts a trifling kernel beside those of the block.

        Under MPS a graph's kernels start with cold code, except between two forks. A whole layer
        forks for its shared experts; an attention worker's would not.
        """
        if self._side is None or not torch.cuda.is_current_stream_capturing():
            yield
            return
        self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):
            self._unused.zero_()
        yield
        torch.cuda.current_stream().wait_stream(self._side)

    def start(self, me: Worker, host: str, port: int) -> None:
        self._peers = Peers(me, self._give_up)
        self._me = me
        self._peers.call(self._ffn, host, port)
        self._peers.watch()
        Attention.current = self

    def _give_up(self) -> None:
        for source in self.sources:
            source.give_up()

    def begin_step(self, payload: str) -> None:
        if reason := self._peers.failure():
            raise ConnectionError(f"{self._me} cannot take a step: {reason}")
        self._steps += 1
        self.step.fill_(self._steps)
        # Every payload has all workers' row counts, but not how many of those are requests' tokens.
        own = payload if self._place == 0 else None
        self._peers.announce(self._ffn, [self._steps, self._place, Running.tokens, own])

    def send(self, hidden_states: Tensor, logits: Tensor | None, layer: int) -> None:
        logits = (
            logits if layer in self._takes_logits else None
        )  # The FFN worker has that gate too.
        self._unless_failed(
            lambda source: source.submit(
                logits, hidden_states=hidden_states, step=self.step, layer=layer
            )
        )

    def receive(self, out: Tensor) -> None:
        with self.forking():
            self._unless_failed(lambda source: source.receive(out=out))

    def _unless_failed(self, call: Callable[[Source], object]) -> None:
        """`check` raises at the step's end. An error now could leave a micro-batch waiting."""
        if self._failed:
            return
        try:
            # The compiled model is the same for both micro-batches, so each call looks up its own.
            call(self.sources[dbo_current_ubatch_id()])
        except (TimeoutError, ConnectionError):
            self._failed = True

    def check(self) -> None:
        """Raises if any step that has finished lacks an FFN output."""
        if self._failed or any(source.stats().unanswered for source in self.sources):
            if not self._peers.failure(_SECONDS_FOR_A_REASON):
                self._peers.fail(f"{self._ffn} has not answered {self._me}")
            raise ConnectionError(f"a step has lost its FFN output: {self._peers.failure()}")

    def close(self) -> None:
        if Attention.current is self:
            Attention.current = None
            self._peers.close()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # A graph may be replaying.
        for source in self.sources:
            source.close()


def _current() -> Attention:
    if Attention.current is None:
        raise RuntimeError("moeroute's connector must be open, got one that is not")
    return Attention.current


def _send(hidden_states: Tensor, logits: Tensor | None, layer: int) -> None:
    _current().send(hidden_states, logits, layer)


def _receive(out: Tensor) -> None:
    _current().receive(out)


_LIBRARY = torch.library.Library("moeroute_afd", "DEF")
# `send` changes nothing, but a compiler would drop it, or move it behind `receive`.
for _name, _arguments, _kernel in (
    ("send", "Tensor(a!) hidden_states, Tensor? logits, int layer", _send),
    ("receive", "Tensor(a!) out", _receive),
):
    _LIBRARY.define(f"{_name}({_arguments}) -> ()")
    _LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moeroute_afd::{_name}", lambda *_: None, lib=_LIBRARY)
