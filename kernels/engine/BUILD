load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "engine",
    srcs = glob(["*.cc"]) + [
        "cuda_backend.h",
        "replica_table.h",
        "scratch.h",
    ],
    hdrs = [
        "admission.h",
        "backend.h",
        "call.h",
        "operator.h",
        "plan.h",
        "tensor_memory.h",
    ],
    visibility = ["//:kernels_and_above"],
    deps = [
        "//kernels/config",
        "//kernels/rebalance",
        "//kernels/route",
    ],
)
