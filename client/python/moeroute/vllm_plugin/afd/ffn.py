"""An FFN worker's end: the server, a lane for each micro-batch, and the order of a step."""

import contextlib
import dataclasses
import socket
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import Lane, Server, _native, connect, serve
from ..._engine.layer import Layer
from ..._engine.load import Load
from ..._engine.step import Blocks
from .. import config, hooks, load
from ..config import LOG
from .layer import ExchangeLayer
from .peers import Peers
from .rendezvous import HOST, Json, Worker

_MOST_TOKENS = 65_536  # Of a lane's step.
_PEER_TIMEOUT_MS = 600_000  # A worker may be compiling. One that has died is not waited for.
_SERVER_TIMEOUT_MS = 1000  # Only a lane on the host waits for its server.


class Shape(NamedTuple):
    sources: int
    max_tokens: int  # Of each.
    micro_batches: int


@dataclasses.dataclass(slots=True)
class _MicroBatch:
    lane: Lane
    rows: list[int]
    place: int = 0  # Of its layer, among those that cross.
    blocks: Blocks | None = None


def _embed(me: Worker, port: int, device: torch.device) -> Server:
    """At the default socket, where `moeroute top` looks, unless that is another server's."""
    options: Json = {"devices": str(device)}
    if metrics := config.afd_metrics(me.rank):
        options.update(metrics=metrics, expert_metrics=True)
    if me == HOST:
        with contextlib.suppress(FileExistsError):
            return serve(**options)
    beside = Path(_native.socket_path("")).with_name(f"afd-{port}-{me.rank}.sock")
    return serve(f"unix:{beside}", **options)


class Ffn:
    def __init__(self, me: Worker, device: torch.device) -> None:
        self._me, self._device = me, device
        self._resources = contextlib.ExitStack()
        self._lanes: list[Lane] = []
        self._batches: dict[int, _MicroBatch] = {}
        self._peers = Peers(me, self._give_up)
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self._begun = False
        self._sources = 0
        self._steps = 0
        self._announced: dict[tuple[int, int], tuple[int, str]] = {}  # By step and source.
        self.rows: dict[int, list[int]] = {}  # Of the last step, by micro-batch and source.

    def open(self, vllm_config: Any, afd_config: Any, shape: Shape) -> Json:
        """Gives what its sources need."""
        if shape.sources * shape.max_tokens > _MOST_TOKENS:
            raise ValueError(
                f"--max-num-batched-tokens must be at most {_MOST_TOKENS // shape.sources} for "
                f"{shape.sources} attention workers to an FFN worker, got {shape.max_tokens}"
            )
        keep, model = self._resources.enter_context, vllm_config.model_config
        if named := config.afd_server():
            address = f"unix:{_native.socket_path(named)}"  # From any folder.
        else:
            address = keep(_embed(self._me, afd_config.port, self._device)).addresses[0]
        router, self._sources = keep(connect(address)), shape.sources
        self._experts = {
            each.spec.number: each
            for each in Layer.by_name.values()
            if isinstance(each, ExchangeLayer)
        }
        for each in self._experts.values():
            each.make_plan(model.dtype)
            # Each micro-batch's tokens are counted in a part of their own.
            each.spec.sizes = each.spec.sizes._replace(
                most_tokens=shape.sources * shape.max_tokens * shape.micro_batches
            )
        self._most_tokens = shape.sources * shape.max_tokens
        load.start(vllm_config, address)

        self._layers = [
            layer
            for layer in range(model.hf_text_config.num_hidden_layers)
            if layer in self._experts or not afd_config.compute_gate_on_attention
        ]
        # A step that is not split goes to the first lane. The last part takes the remainder.
        for most in (shape.max_tokens, -(-shape.max_tokens // 2))[: shape.micro_batches]:
            lane = router.lane(
                [each.plan for each in self._experts.values() if each.plan],
                max_tokens=most,
                device=self._device,
                sources=shape.sources,
                hidden_size=model.hf_text_config.hidden_size,
                hidden_dtype=model.dtype,
                timeout_ms=_SERVER_TIMEOUT_MS,
                source_timeout_ms=_PEER_TIMEOUT_MS,
                reply_timeout_ms=_PEER_TIMEOUT_MS,
            )
            self._lanes.append(keep(lane))
        self._listener = keep(socket.create_server((afd_config.host, 0)))
        self._address = address
        return {
            "server": address,
            "port": self._listener.getsockname()[1],
            "takes_logits": [
                number for number, each in self._experts.items() if each.plan and not each.has_gate
            ],
            "tickets": [list(map(lane.ticket, range(shape.sources))) for lane in self._lanes],
        }

    def start(self, callers: list[Worker], host: str, hosts_port: int) -> None:
        if self._me != HOST:
            self._peers.call(HOST, host, hosts_port)
        with self._listener:
            self._peers.answer(self._listener, callers)
        self._peers.watch()
        for each in self._experts.values():
            each.lanes = self._lanes
        for reason in {each.why_local for each in self._experts.values()} - {""}:
            LOG.warning("moeroute prepares no routes for a layer where %s", reason)
        LOG.info(
            "moeroute carries %s's tokens: see `moeroute top --server %s`", self._me, self._address
        )

    def _give_up(self) -> None:
        for lane in self._lanes:
            for source in range(self._sources):
                lane.give_up(source)

    def _announcement(self, source: int) -> tuple[int, str]:
        """Waits for that source's token count in this step. The first's comes with the payload."""
        while (self._steps, source) not in self._announced:
            if (announced := self._peers.next_step()) is None:
                if reason := self._peers.failure():
                    self.close()  # The other sources may be waiting.
                    raise ConnectionError(f"{self._me} cannot take a step: {reason}")
                raise SystemExit  # It was closed. This ends the loop's thread quietly.
            step, place, tokens, payload = announced
            self._announced[step, place] = tokens, payload
        return self._announced[self._steps, source]

    def _count_last_step(self) -> None:
        """Each source's tokens come first in its rows, and padding after them."""
        firsts = {at: at * self._most_tokens for at in self.rows}
        for source in range(self._sources):
            tokens, _ = self._announcement(source)
            del self._announced[self._steps, source]
            for at, rows in sorted(self.rows.items()):
                if Load.current and tokens > 0:
                    Load.current.count(firsts[at], min(tokens, rows[source]))
                tokens -= rows[source]
                firsts[at] += rows[source]

    def next_step(self) -> str:
        """Waits for an attention worker to begin one, and gives its payload."""
        if self._steps:
            self._count_last_step()
        self._steps += 1
        _, payload = self._announcement(0)
        self._step.fill_(self._steps)
        if self._steps == 2 and (reason := self._lanes[0].stats().why_slow):
            LOG.warning("moeroute's exchange is slow: %s", reason)
        return payload

    def prepare(self, rows: dict[int, list[int]]) -> None:
        """For a step that is run or captured, and not for a replay. `rows` are by micro-batch."""
        self._batches = {at: _MicroBatch(self._lanes[at], counts) for at, counts in rows.items()}
        self._begun = False

    def _expect(self, batch: _MicroBatch) -> None:
        layer = self._layers[batch.place]
        experts = self._experts.get(layer)
        # A lane on a GPU waits for no routes, so the server needs another micro-batch's time.
        in_line = self._device.type == "cuda" and len(self._batches) == 1
        plan = experts.plan_for(in_line) if experts else None
        batch.blocks = block_size = None
        if experts and plan:
            batch.blocks = experts.blocks(sum(batch.rows))
            block_size = experts.block_size(batch.blocks)
        batch.lane.expect(plan, batch.rows, step=self._step, layer=layer, block_size=block_size)

    def receive(self, micro_batch: int) -> tuple[Tensor, Tensor | None, list[int]]:
        """The next layer's hidden states, its logits if it needs any, and each source's rows."""
        if not self._begun:
            self._begun = True
            for each in self._batches.values():
                self._expect(each)
        batch = self._batches[micro_batch]
        with torch.inference_mode(False):  # For `Routed`.
            routes = batch.lane.wait()
        if not (experts := self._experts.get(self._layers[batch.place])):
            return routes.hidden_states, None, batch.rows
        step = experts.step_for(routes, batch.blocks)
        step.first_token = micro_batch * self._most_tokens
        hooks.give_step(step)
        return routes.hidden_states, experts.logits_for(routes.hidden_states), batch.rows

    def reply(self, micro_batch: int, output: Tensor) -> None:
        batch = self._batches[micro_batch]
        batch.lane.reply(output.detach())
        batch.place += 1
        if batch.place < len(self._layers):
            self._expect(batch)  # So that the server routes it while the other micro-batch runs.

    def close(self) -> None:
        self._peers.close()
        self._give_up()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # A graph may be replaying.
        self._resources.close()
