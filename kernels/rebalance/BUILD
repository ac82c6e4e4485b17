load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "rebalance",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//kernels:__subpackages__"],
    deps = ["//kernels:operator_kit"],
)
