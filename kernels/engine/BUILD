load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "engine",
    srcs = glob(["*.cc"]) + [
        "cuda_backend.h",
        "replica_table.h",
        "scratch.h",
    ],
    hdrs = [
        "backend.h",
        "call.h",
        "operator.h",
        "plan.h",
        "tensor_memory.h",
    ],
    visibility = ["//:kernels_and_above"],
    deps = [
        "//kernels/config",
        "//kernels/cuda:runtime",
        "//kernels/gate:cpu",
        "//kernels/gate:cuda",
        "//kernels/group:cpu",
        "//kernels/group:cuda",
        "//kernels/rebalance",
        "//kernels/route",
        "//kernels/route:fused_cuda",
        "//kernels/select:cpu",
        "//kernels/select:cuda",
        "//kernels/select:unusual_cuda",
        "//kernels/spread:cpu",
        "//kernels/spread:cuda",
    ],
)
