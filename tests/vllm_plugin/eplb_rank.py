"""One of two ranks on the CPU, with vLLM's own EPLB state and weight shuffle.

`python eplb_rank.py RANK FOLDER` takes a round for each load in loads.npy, and writes RANK.npz.
"""

import sqlite3  # noqa: F401 A conda Python's needs its own libstdc++, so it must come before torch.

# isort: split
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm import config, distributed
from vllm.distributed.eplb.eplb_state import EplbState
from vllm.plugins import load_general_plugins

RANKS, SPARE = 2, 4


def main(rank, folder):
    loads = torch.from_numpy(np.load(folder / "loads.npy"))
    _, layers, experts = loads.shape
    size = (experts + SPARE) // RANKS
    own = slice(rank * size, (rank + 1) * size)
    settings = config.VllmConfig(device_config=config.DeviceConfig("cpu"))
    parallel = settings.parallel_config
    parallel.enable_eplb = True  # Its check refuses a CPU.
    parallel.eplb_config = config.EPLBConfig(
        window_size=1, step_interval=1, use_async=False, communicator="torch_gloo"
    )
    with config.set_current_vllm_config(settings):
        load_general_plugins()
        distributed.init_distributed_environment(RANKS, rank, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(RANKS, 1)

    # An expert's weight is its id.
    first = torch.tensor(EplbState.build_initial_global_physical_to_logical_map(experts, SPARE))
    weights = first[own, None].float().repeat(layers, 1, 1)
    model = SimpleNamespace(
        num_moe_layers=layers,
        num_expert_groups=1,
        num_routed_experts=experts,
        num_logical_experts=experts,
        num_redundant_experts=SPARE,
        num_physical_experts=experts + SPARE,
        expert_weights=[[each] for each in weights],
        num_local_physical_experts=size,
        moe_layers=[],
        set_eplb_state=lambda *_, **__: None,
    )
    state = EplbState(parallel, torch.device("cpu"))
    state.add_model(model, SimpleNamespace(model="model", compute_hash=str, compile_factors=dict))
    (layout,) = state.model_states.values()
    seen = {"slots": [], "weights": []}
    for load in loads:
        shares = (load / layout.logical_replica_count).gather(1, layout.physical_to_logical_map)
        layout.expert_load_pass[:, own] = shares[:, own]
        # The shuffle times itself on a GPU, and waits for its stream.
        event = mock.Mock(**{"return_value.elapsed_time.return_value": 0.0})
        stand_ins = {"Event": event, "current_stream": mock.Mock(), "stream": mock.MagicMock()}
        with mock.patch.multiple(torch.cuda, **stand_ins), mock.patch("torch.Event", event):
            state.step()
        seen["slots"].append(layout.physical_to_logical_map.clone())
        seen["weights"].append(weights[..., 0].clone())
    np.savez(folder / f"{rank}.npz", **seen)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
