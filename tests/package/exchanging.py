"""One end of an exchange, in a container. It takes a step for each number on its input."""

import sys
from pathlib import Path

import numpy as np

import moeroute

TICKET = Path("/run/moeroute/ticket")
router = moeroute.connect()


def owner():
    plan = router.plan(moeroute.RouterConfig(num_experts=4, topk=1))
    lane = router.lane(
        [plan], max_tokens=1, sources=1, timeout_ms=1000, hidden_size=8, hidden_dtype="float32"
    )
    TICKET.write_text(lane.ticket(0))
    print("ready", flush=True)
    for step in map(int, sys.stdin):
        lane.expect(plan, [1], step=step)
        routes = lane.wait()
        lane.reply(routes.hidden_states * routes.ids.astype(np.float32))


def source():
    end = router.join(TICKET.read_text())
    print("ready", flush=True)
    for line in sys.stdin:
        if line.startswith("rejoin"):
            end.rejoin(TICKET.read_text())
            continue
        try:
            states = np.full((1, 8), int(line), np.float32)
            end.submit(np.float32([[0, 0, 0, 1]]), hidden_states=states, step=int(line))
            print(end.receive()[0, 0], flush=True)
        except ConnectionError:
            print("gone", flush=True)


{"owner": owner, "source": source}[sys.argv[1]]()
