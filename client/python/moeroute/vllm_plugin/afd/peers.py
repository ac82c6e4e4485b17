"""The sockets that announce each step, and by which all workers learn that one has gone.

Each attention worker has one to its FFN worker, and each FFN worker one to the first. A thread that
needs no GIL writes a zero byte to each every second, so a worker that compiles is still heard, and
a frozen one is not.
"""

import contextlib
import json
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from ... import _native
from ..config import LOG
from .rendezvous import Worker

_SECONDS_TO_LINK = 120
_SECONDS_UNTIL_FROZEN = 20.0
_SECONDS_BETWEEN_LOOKS = 0.02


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
        self._link(peer, link)

    def _link(self, peer: Worker, link: socket.socket) -> None:
        link.settimeout(_SECONDS_UNTIL_FROZEN)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _native.start_heartbeat(link.fileno())
        self._links[peer] = link

    def answer(self, listener: socket.socket, callers: list[Worker]) -> None:
        """Any other connection, such as a port scan's, is closed."""
        listener.settimeout(_SECONDS_BETWEEN_LOOKS)
        deadline = time.monotonic() + _SECONDS_TO_LINK
        while absent := [each for each in callers if each not in self._links]:
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"{absent[0]} has not called {self._me} in {_SECONDS_TO_LINK} s"
                )
            with contextlib.suppress(TimeoutError, ConnectionAbortedError):
                link, _ = listener.accept()
                threading.Thread(target=self._greet, args=(link, callers), daemon=True).start()

    def _greet(self, link: socket.socket, callers: list[Worker]) -> None:
        link.settimeout(_SECONDS_UNTIL_FROZEN)
        with contextlib.suppress(OSError, ValueError, TypeError):
            with link.makefile("rb", buffering=0) as unbuffered:
                caller = Worker(*json.loads(unbuffered.readline(64)))
            with self._lock:
                if caller in callers and caller not in self._links:
                    self._link(caller, link)
                    return
        link.close()

    def watch(self) -> None:
        for peer, link in self._links.items():
            threading.Thread(None, self._read, "moeroute-peer", (peer, link), daemon=True).start()

    def _read(self, peer: Worker, link: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError), link.makefile("rb") as lines:
            try:
                for line in lines:
                    kind, message = json.loads(line.replace(b"\0", b""))
                    if kind == "step":
                        self._steps.put(message)
                    else:
                        self.fail(message)
            except TimeoutError:
                self.fail(f"{peer} is frozen: it has been silent for {_SECONDS_UNTIL_FROZEN:g} s")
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
