"""What a rank's experts cost in time."""

from typing import NamedTuple

from .._files.models import Model
from .._files.reading import Array


class Gpu(NamedTuple):
    """From its maker's data sheet."""

    gigabytes_a_second: int
    teraflops: int  # Dense, with 16 bits.
    has_fp8: bool = True  # That doubles them.


GPUS = {
    "a100": Gpu(2039, 312, has_fp8=False),
    "b200": Gpu(8000, 2250),
    "h100": Gpu(3350, 989),
    "h20": Gpu(4000, 148),
    "h200": Gpu(4800, 989),
    "h800": Gpu(3350, 989),
    "l40s": Gpu(864, 362),
}
# Fitted by bench/rank_times.py, on an H200. The first two overlap, so a slot seems to be read at
# the memory's full rate.
_FIXED_US = 39.0
_OF_THE_BANDWIDTH = 1.0
_OF_THE_FLOPS = 0.38


class Costs(NamedTuple):
    """In microseconds."""

    fixed: float
    read: float  # For each slot that has a route.
    route: float

    @staticmethod
    def of(model: Model, gpu: Gpu) -> "Costs":
        if not model.expert_weights:
            raise ValueError(
                "--costs must be given for a config without hidden_size and moe_intermediate_size, "
                "got none"
            )
        teraflops = gpu.teraflops * (2 if gpu.has_fp8 and model.compute_bits == 8 else 1)
        return Costs(
            _FIXED_US,
            model.expert_bytes / (_OF_THE_BANDWIDTH * gpu.gigabytes_a_second * 1e3),
            2 * model.expert_weights / (_OF_THE_FLOPS * teraflops * 1e6),
        )

    def microseconds(self, routes: Array) -> Array:
        """The last dimension is a rank's slots."""
        times: Array = self.fixed + self.read * (routes > 0).sum(-1) + self.route * routes.sum(-1)
        return times
