"""How a deployment's workers find each other, at afd-plugin's host and port."""

import contextlib
import datetime
import json
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed

from ..config import LOG

Json = dict[str, Any]

_TO_ARRIVE = datetime.timedelta(minutes=30)  # An FFN worker loads its weights first.
_TO_ANSWER = datetime.timedelta(minutes=2)
_TO_HEAR = datetime.timedelta(seconds=5)
_SECONDS_BETWEEN_REMINDERS = 20.0


class Worker(NamedTuple):
    role: str
    rank: int

    def __str__(self) -> str:
        return f"{'FFN' if self.role == 'ffn' else self.role} worker {self.rank}"


HOST = Worker("ffn", 0)


class Rendezvous:
    def __init__(self, host: str, port: int, me: Worker) -> None:
        self._me, self._where = me, f"{host}:{port}"
        self._arrived: dict[Worker, Json] = {}
        with self._waiting_for("the others" if me == HOST else str(HOST)):
            # Shared, since afd-plugin's own transport may meet at this port next.
            store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
                host, port, None, me == HOST, _TO_ARRIVE, wait_for_workers=False, multi_tenant=True
            )
        self._store = torch.distributed.PrefixStore("moeroute", store)  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _waiting_for(self, whom: str) -> Iterator[None]:
        done = threading.Event()

        def remind() -> None:
            while not done.wait(_SECONDS_BETWEEN_REMINDERS):
                LOG.warning(
                    "%s still waits at %s for %s, which must have MOEROUTE_AFD=1 too",
                    self._me,
                    self._where,
                    whom,
                )

        threading.Thread(target=remind, name="moeroute-reminder", daemon=True).start()
        try:
            yield
        except torch.distributed.DistError as error:
            raise ConnectionError(
                f"{self._me} could not meet {whom} at {self._where}: {error}"
            ) from None
        finally:
            done.set()

    def _read(self, key: str, whom: str, timeout: datetime.timedelta) -> Any:
        with self._waiting_for(whom):
            self._store.wait([key], timeout)
            return json.loads(self._store.get(key))

    def arrive(self, workers: list[Worker], terms: Json, sizes: Json) -> dict[Worker, Json]:
        """Everybody's `sizes`, once all have come with the same `terms`."""
        own = self._store.add("arrivals", 1)
        self._store.set(f"arrival {own}", json.dumps([self._me, terms, sizes]))
        with self.refusing_together():
            # In order of arrival, since those whose counts differ would wait for different peers.
            for place in range(1, max(len(workers), own) + 1):
                absent = ", ".join(str(each) for each in workers if each not in self._arrived)
                name, their_terms, their_sizes = self._read(f"arrival {place}", absent, _TO_ARRIVE)
                self._admit(Worker(*name), terms, their_terms)
                self._arrived[Worker(*name)] = their_sizes
        return self._arrived

    def _admit(self, other: Worker, ours: Json, theirs: Json) -> None:
        for name, value in ours.items():
            if theirs.get(name) != value:
                raise ValueError(
                    f"{name} must be the same in every worker, got {value!r} in {self._me} and "
                    f"{theirs.get(name)!r} in {other}"
                )
        if other in self._arrived:
            raise ValueError(
                f"each worker must have a rank of its own, got {other} twice: start a role's "
                "workers as one engine, with data or tensor parallelism"
            )

    @contextlib.contextmanager
    def refusing_together(self) -> Iterator[None]:
        """The store ends with its host, which therefore stays until the others have read why."""
        try:
            yield
        except ValueError:
            with contextlib.suppress(torch.distributed.DistError):
                if self._store.add("refusals", 1) == self._store.add("arrivals", 0):
                    self._store.set("all have refused", "")
                if self._me == HOST:
                    self._store.wait(["all have refused"], _TO_HEAR)
            raise

    def say(self, topic: str, message: Any) -> None:
        self._store.set(f"{topic} of {self._me}", json.dumps(message))

    def hear(self, topic: str, worker: Worker) -> Any:
        return self._read(f"{topic} of {worker}", str(worker), _TO_ANSWER)
