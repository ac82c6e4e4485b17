"""Generates through SGLang's engine on a CPU, and writes what came of it to result.json."""

import json
import os
import sys
import time
import types
import urllib.request
from pathlib import Path

import sglang

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ("The capital of France is", "def fibonacci(n):")

# Without its own CPU kernels SGLang imports this one, and then takes plain torch instead.
sys.modules["vllm._custom_ops"] = types.ModuleType("vllm._custom_ops")
sys.modules["vllm._custom_ops"].rotary_embedding = None

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=NAME,
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        max_total_tokens=256,
        disable_overlap_schedule=True,
        log_level="info",
    )
    replies = [engine.generate(each, {"temperature": 0, "max_new_tokens": 12}) for each in PROMPTS]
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
