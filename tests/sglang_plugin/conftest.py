import contextlib
import os

# SGLang reads these when it is imported. Its routers are compiled unless Dynamo is off.
os.environ |= {"MOEROUTE_SGLANG": "1", "MOEROUTE_EPLB": "1", "TORCHDYNAMO_DISABLE": "1"}

if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
from sglang.srt import distributed, plugins, runtime_context
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.server_args import ServerArgs

from moeroute._engine.layer import Layer


@pytest.fixture(scope="session", autouse=True)
def _world(tmp_path_factory):
    plugins.load_plugins()
    runtime_context.publish(
        ServerArgs(model_path="dummy", device="cpu"),
        role="test",
        ranks=runtime_context.SpawnRanks(world_rank=0),
    )
    initialize_moe_config()
    distributed.init_distributed_environment(
        world_size=1,
        rank=0,
        local_rank=0,
        distributed_init_method=f"file://{tmp_path_factory.mktemp('world')}/store",
        backend="gloo",
    )
    distributed.initialize_model_parallel(backend="gloo")


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    Layer.by_name.clear()
    runtime_context.get_resources().expert_location_metadata = None


@pytest.fixture
def flags():
    """Sets SGLang's flags, for one test."""
    with contextlib.ExitStack() as stack:
        yield lambda group, **values: stack.enter_context(
            getattr(runtime_context.get_exec(), group).override(**values)
        )
