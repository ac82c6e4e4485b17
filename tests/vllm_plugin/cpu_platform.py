"""A vLLM platform on which its CUDA package runs a small model without a GPU, or attention."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum


class Platform(CpuPlatform):
    _enum = PlatformEnum.UNSPECIFIED  # So that layers take the paths that they take on a GPU.

    @classmethod
    def check_and_update_config(cls, config):
        parallel = config.parallel_config
        kept = parallel.distributed_executor_backend, parallel.enable_dbo
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "cpu_worker.Worker"
        super().check_and_update_config(config)
        parallel.distributed_executor_backend, parallel.enable_dbo = kept
        config.compilation_config.custom_ops[:] = ["none"]

    @classmethod
    def get_device_communicator_cls(cls):
        return "cpu_worker.Communicator"


def find():
    return "cpu_platform.Platform"
