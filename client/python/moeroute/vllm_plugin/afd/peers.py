"""The sockets that announce each step, and by which all workers learn that one has gone.

Each attention worker has one to its FFN worker, and each FFN worker one to the first.
"""

import contextlib
import json
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any

from ..config import LOG
from .rendezvous import Worker

_SECONDS_TO_LINK = 120


def _send(link: socket.socket, kind: str, message: Any) -> None:
    with contextlib.suppress(OSError):  # Its reader finds the socket closed, and says whose it was.
        link.sendall(json.dumps([kind, message]).encode() + b"\n")


class Peers:
    def __init__(self, me: Worker, on_failure: Callable[[], None] = lambda: None) -> None:
        self._me, self._on_failure = me, on_failure
        self._links: dict[Worker, socket.socket] = {}
        self._steps: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._failure = ""

    def call(self, peer: Worker, host: str, port: int) -> None:
        link = socket.create_connection((host, port), _SECONDS_TO_LINK)
        _send(link, *self._me)
        self._links[peer] = link

    def answer(self, listener: socket.socket, callers: list[Worker]) -> None:
        listener.settimeout(_SECONDS_TO_LINK)
        while absent := [each for each in callers if each not in self._links]:
            try:
                link, _ = listener.accept()
                link.settimeout(_SECONDS_TO_LINK)
                with link.makefile("rb", buffering=0) as unbuffered:
                    caller = Worker(*json.loads(unbuffered.readline(64)))
            except (OSError, ValueError, TypeError) as error:
                raise ConnectionError(f"{absent[0]} has not called {self._me}: {error}") from None
            self._links[caller] = link

    def watch(self) -> None:
        for peer, link in self._links.items():
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(None, self._read, "moeroute-peer", (peer, link), daemon=True).start()

    def _read(self, peer: Worker, link: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError), link.makefile("rb") as lines:
            for kind, message in map(json.loads, lines):
                if kind == "step":
                    self._steps.put(message)
                else:
                    self.fail(message)
        self.fail(f"{peer} has gone")
        with self._lock:
            link.close()

    def _end(self, failure: str) -> bool:
        """False if they had ended before."""
        with self._lock:
            if self._ended.is_set():
                return False
            self._failure = failure
            self._ended.set()
            for link in self._links.values():
                if failure:
                    _send(link, "failure", failure)
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_WR)
        self._steps.put(None)
        return True

    def fail(self, reason: str) -> None:
        """Tells every worker. Only the first reason counts."""
        if self._end(reason):
            LOG.error("moeroute has stopped the exchange of %s: %s", self._me, reason)
            self._on_failure()

    def close(self) -> None:
        self._end("")

    def failure(self, seconds: float = 0) -> str:
        self._ended.wait(seconds)
        return self._failure

    def announce(self, peer: Worker, step: Any) -> None:
        with self._lock:
            _send(self._links[peer], "step", step)

    def next_step(self) -> Any:
        """None once they have failed or closed."""
        return None if self._ended.is_set() else self._steps.get()
