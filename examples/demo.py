"""Starts a server, routes a DeepSeek-V3-shaped batch through it, and checks the answer in NumPy."""

import subprocess
import sys
import tempfile

import numpy as np
from numpy.typing import NDArray

import moeroute

TOKENS, EXPERTS, GROUPS, KEPT, TOPK, SCALE, BLOCK = 16, 256, 8, 4, 8, 2.5, 4


def check(routes: moeroute.Routes, logits: NDArray[np.float32], bias: NDArray[np.float32]) -> None:
    scores = 1 / (1 + np.exp(-logits))
    keys = (scores + bias).reshape(TOKENS, GROUPS, -1)
    dropped = np.sort(keys)[..., -2:].sum(-1).argsort()[:, :-KEPT]
    keys[np.arange(TOKENS)[:, None], dropped] = -np.inf
    ids = np.argsort(-keys.reshape(TOKENS, -1), kind="stable")[:, :TOPK]
    weights = np.take_along_axis(scores, ids, 1)
    np.testing.assert_array_equal(routes.ids, ids)
    np.testing.assert_allclose(
        routes.weights, SCALE * weights / weights.sum(1, keepdims=True), 1e-5
    )
    listed = routes.sorted_token_ids[routes.sorted_token_ids < ids.size]
    np.testing.assert_array_equal(listed, np.argsort(ids, axis=None, kind="stable"))


def main() -> None:
    config = moeroute.RouterConfig(
        num_experts=EXPERTS,
        topk=TOPK,
        num_expert_group=GROUPS,
        topk_group=KEPT,
        scoring_func="sigmoid",
        renormalize=True,
        routed_scaling_factor=SCALE,
    )
    random = np.random.default_rng(0)
    logits = random.standard_normal((TOKENS, EXPERTS), np.float32)
    bias = random.normal(0, 0.1, EXPERTS).astype(np.float32)

    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/server.sock"
        command = [sys.executable, "-m", "moeroute", "serve", "--listen", address]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout is not None
                print("Server:", server.stdout.readline())
                with moeroute.connect(address) as router:
                    routes = router.route(config, logits, bias, block_size=BLOCK)
            finally:
                server.terminate()

    for token in range(3):
        print(
            f"token {token}: experts {routes.ids[token]}, weights {routes.weights[token].round(2)}"
        )
    for block in range(3):
        listed = routes.sorted_token_ids[block * BLOCK :][:BLOCK]
        tokens = listed[listed < TOKENS * TOPK] // TOPK
        print(f"block {block}: expert {routes.experts_ids[block]}, tokens {tokens}")
    check(routes, logits, bias)
    print(f"\nThe routes of all {TOKENS} tokens match NumPy's.")


if __name__ == "__main__":
    main()
