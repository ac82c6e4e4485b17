"""Generates through SGLang's engine, and writes what came of it to result.json.

It takes the engine's arguments and the requests, as JSON.
"""

import json
import os
import sys
import time
import types
import urllib.request
from pathlib import Path

import sglang

# Without its own CPU kernels SGLang imports this one, and then takes plain torch instead.
sys.modules["vllm._custom_ops"] = types.ModuleType("vllm._custom_ops")
sys.modules["vllm._custom_ops"].rotary_embedding = None

if __name__ == "__main__":
    arguments, requests = map(json.loads, sys.argv[1:])
    engine = sglang.Engine(**arguments, log_level="info")
    greedy = {"temperature": 0, "max_new_tokens": 12}
    replies = [engine.generate(**each, sampling_params=greedy) for each in requests]
    result = {
        "tokens": [each["output_ids"] for each in replies],
        "routed": sum(
            each["meta_info"]["prompt_tokens"] + len(each["output_ids"]) - 1 for each in replies
        ),
        "report": engine.get_server_info()["internal_states"][0].get("moeroute"),
    }
    if port := os.environ.get("MOEROUTE_METRICS"):
        time.sleep(3)  # The load is reported every second.
        result["metrics"] = (
            urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        )
    Path("result.json").write_text(json.dumps(result))
    engine.shutdown()
