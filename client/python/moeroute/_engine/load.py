"""Gives the load that this process counts to the node's own server, or to one that it embeds."""

import atexit
import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from .. import _native, serve
from .histograms import Histograms
from .spec import LayerSpec, OwnRows

_SECONDS_BETWEEN_REPORTS = 1.0
_SECONDS_UNTIL_IDLE = 60.0  # A step that was queued has run by then.
_MOST_NAME_BYTES = 256


def _socket_for(metrics: str) -> str:
    """Starts a server for that port, unless another worker of the node has."""
    port = metrics.rpartition(":")[2]
    own = f"unix:{Path(_native.socket_path('')).with_name(f'metrics-{port}.sock')}"
    # `moeroute top` looks at the default socket.
    for listen in ([own, f"unix:{_native.socket_path('')}"], [own]):
        with contextlib.suppress(FileExistsError):
            serve(listen, devices="cpu", metrics=metrics, expert_metrics=True)
            break
    return own


class Load:
    current: "Load | None" = None

    def __init__(self, where: str, model: str, log: logging.Logger) -> None:
        """`where` is unix:PATH, empty for the default socket, or [HOST:]PORT for metrics."""
        self._where, self._log = where, log
        self._model = model.encode(errors="replace")[:_MOST_NAME_BYTES].decode(errors="ignore")
        self._address = self._find_server()
        self._histograms: dict[LayerSpec, Histograms] = {}
        self._groups: list[Histograms] = []
        self._lock = threading.Lock()
        self._counted_at = -_SECONDS_UNTIL_IDLE
        self._failure = ""
        threading.Thread(target=self._report_often, name="moeroute-load", daemon=True).start()
        atexit.register(self.report)
        log.info("moeroute counts the experts' load: see `moeroute top --server %s`", self._address)

    def _find_server(self) -> str:
        if self._where and not self._where.startswith("unix:"):
            return _socket_for(self._where)
        return f"unix:{_native.socket_path(self._where)}"

    def room(self, layer: LayerSpec, own: OwnRows) -> Tensor | None:
        """Where a top-k may write its ids, which then need no copy."""
        return self._histograms[layer].room(layer, own) if layer in self._histograms else None

    def record(
        self, layer: LayerSpec, ids: Tensor, own: OwnRows, every: Iterable[LayerSpec]
    ) -> None:
        """The first layer to run makes room for all that are like it. That step is not captured."""
        if layer not in self._histograms:
            alike = [
                each
                for each in every
                if each.is_counted and each not in self._histograms and each.sizes == layer.sizes
            ]
            self._groups.append(Histograms(alike, ids))
            self._histograms.update(dict.fromkeys(alike, self._groups[-1]))
        self._histograms[layer].record(layer, ids, own)

    @contextlib.contextmanager
    def step(self, tokens: int) -> Iterator[None]:
        """Around a step that serves requests."""
        for each in self._groups:
            each.begin_step(tokens)
        yield
        self.count(0, tokens)

    def count(self, first_token: int, tokens: int) -> None:
        """Of the step that has just been run or queued."""
        self._counted_at = time.monotonic()
        for each in self._groups:
            each.count(first_token, tokens)

    def report(self) -> None:
        """What a server does not take is kept for the next report."""
        with self._lock:
            if time.monotonic() - self._counted_at > _SECONDS_UNTIL_IDLE and not self._failure:
                return
            try:
                if self._failure:
                    self._find_server()
                for each in self._groups:
                    if layers := each.unreported():
                        _native.report_load(
                            self._address, json.dumps({"model": self._model, "layers": layers})
                        )
                        each.mark_reported()
                self._failure = ""
            except (OSError, RuntimeError, ValueError) as error:
                if not self._failure:
                    self._log.warning(
                        "moeroute keeps the experts' load until a server takes it: %s", error
                    )
                self._failure = str(error)

    def _report_often(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_REPORTS)
            if Load.current is not self:
                return
            self.report()
