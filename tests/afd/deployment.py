"""Engines in processes of their own, as worker.py runs them."""

import contextlib
import json
import os
import queue
import random
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

HERE = Path(__file__).parent
HAS_GPU = torch.cuda.is_available()
ENGINE = {
    "skip_tokenizer_init": True,
    "dtype": "float32",  # In 16 bits, rounding would now and then change a token's experts.
    "moe_backend": "triton",
    "distributed_executor_backend": "uni",
    "max_model_len": 32,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 33,
    "max_logprobs": -1,
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 24,
    "gpu_memory_utilization": 0.02,
    "disable_nccl_for_dp_synchronization": True,
    **({"attention_backend": "TRITON_ATTN"} if HAS_GPU else {}),
}
GRAPHS = {
    "enforce_eager": False,
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4]},
}
MICRO_BATCHES = {
    "enable_dbo": True,
    "dbo_decode_token_threshold": 2,
    "dbo_prefill_token_threshold": 8,
}


def free_port():
    """Below those that Linux gives to connections, one of which could take it meanwhile."""
    while True:
        address = ("127.0.0.1", random.SystemRandom().randrange(10_000, 32_768))
        with contextlib.suppress(OSError), socket.create_server(address):
            return address[1]


class Engine:
    def __init__(self, arguments, settings):
        self.process = subprocess.Popen(
            [sys.executable, "-Xfaulthandler", HERE / "worker.py", json.dumps(ENGINE | arguments)],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.log, self._answers = [], queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            if line.startswith("= "):
                self._answers.put(json.loads(line[2:]))
            else:
                self.log.append(line)
        self._answers.put({"error": "it has ended"})

    def tell(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)

    def answer(self):
        return self._answers.get(timeout=300)

    def ask(self, *command):
        self.tell(*command)
        return self.answer()

    def stop(self):
        """Only one that does not end with its input is killed."""
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
        print(*self.log[-60:], sep="")


def await_ready(*engines):
    """Fails with the first that does, since its peers would wait for it."""
    pool = ThreadPoolExecutor(len(engines))
    answers = [pool.submit(each.answer) for each in engines]
    pool.shutdown(wait=False)
    for each in as_completed(answers):
        assert each.result() == "ready"


class Deployment:
    def __init__(self, folder, checkpoint):
        self._checkpoint, self._engines = str(checkpoint), []
        shared = HERE.parent / "vllm_plugin"
        platform = None if HAS_GPU else shared / "without_gpu"
        folders = (platform, HERE, shared, os.environ.get("PYTHONPATH"))
        self.settings = {
            "PYTHONPATH": os.pathsep.join(str(each) for each in folders if each),
            "XDG_RUNTIME_DIR": str(folder),
            "VLLM_CACHE_ROOT": str(checkpoint.with_name("vllm_cache")),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_USE_V2_MODEL_RUNNER": "0",
            "VLLM_MLA_DISABLE": "1",
            "VLLM_DISABLE_PYNCCL": "1",  # It refuses two ranks on one GPU.
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "MOEROUTE_VLLM": "",
        }
        if not HAS_GPU:
            self.settings.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

    def engine(self, arguments, **settings):
        self._engines.append(
            Engine({"model": self._checkpoint, **arguments}, self.settings | settings)
        )
        return self._engines[-1]

    def start(
        self, attentions=1, ffns=1, *, gate_on_attention=False, attention=None, apart=False, **both
    ):
        """The FFN workers, and the attention workers. `apart` gives the former the second GPU."""
        afd = {
            "port": free_port(),
            "num_attention_ranks": attentions,
            "num_ffn_ranks": ffns,
            "compute_gate_on_attention": gate_on_attention,
        }

        def role(name, count, own, **settings):
            arguments = {"additional_config": {"afd": {"role": name, **afd}}, **both, **own}
            settings |= {
                "MOEROUTE_AFD": "1",
                "VLLM_DP_SIZE": str(count),
                "VLLM_DP_RANK_LOCAL": "0",
                "VLLM_DP_MASTER_PORT": str(free_port()),
            }
            return [
                self.engine(arguments, VLLM_DP_RANK=str(rank), **settings) for rank in range(count)
            ]

        second = {"CUDA_VISIBLE_DEVICES": "1", "VLLM_DISABLE_PYNCCL": "0"}
        apart = apart and HAS_GPU
        return (
            role("ffn", ffns, {}, **second if apart else {}),
            role("attention", attentions, attention or {}, VLLM_DISABLE_PYNCCL=str(int(not apart))),
        )

    def stop(self):
        for each in reversed(self._engines):
            each.stop()
