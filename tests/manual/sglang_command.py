"""`sglang`, with the flags that a shared GPU or a machine without one need."""

import sys
import types

import torch
from sglang.cli.main import main

FLAGS = "--max-total-tokens=256 --grammar-backend=none --disable-overlap-schedule"
if torch.cuda.is_available():
    FLAGS += " --attention-backend=triton --sampling-backend=pytorch"
    FLAGS += " --cuda-graph-max-bs-decode=2 --cuda-graph-max-bs-prefill=32"
else:
    FLAGS += " --device=cpu --dtype=float32 --attention-backend=torch_native"
    # Without its own CPU kernels SGLang imports this one, and then takes plain torch instead.
    sys.modules["vllm._custom_ops"] = types.ModuleType("vllm._custom_ops")
    sys.modules["vllm._custom_ops"].rotary_embedding = None

if __name__ == "__main__":
    sys.argv += FLAGS.split()
    main()
