"""A pretrained model in SGLang's engine. It downloads 2.7 GB."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


def generate(**settings):
    inherited = {name: value for name, value in os.environ.items() if "MOEROUTE" not in name}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, Path(__file__).with_name("generate.py")],
            cwd=folder,
            env=inherited | settings | {"XDG_RUNTIME_DIR": folder},
            check=True,
            timeout=400,
        )
        return json.loads(Path(folder, "result.json").read_text())


def test_the_tokens_are_stocks_and_the_load_is_the_requests():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    stock, ours = generate(), generate(MOEROUTE_SGLANG="1", MOEROUTE_METRICS=port)
    assert stock["report"] is None
    assert [each["taken"] for each in ours["report"].values()] == [["gate", "topk"]] * 24
    assert ours["tokens"] == stock["tokens"]
    assert sum(map(len, ours["tokens"])) > 12
    counts = re.findall(
        r"^moeroute_layer_routes_total\{.*granite.*\} (\d+)$", ours["metrics"], re.M
    )
    assert counts == [str(8 * ours["routed"])] * 24
