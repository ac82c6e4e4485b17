load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "launch",
    hdrs = [
        "driver.h",
        "gpu.h",
    ],
    textual_hdrs = glob(["*.cuh"]),
    visibility = ["//:kernels_and_above"],
    deps = ["@conda//:cudart"],
)

cc_library(
    name = "runtime",
    srcs = ["runtime.cc"],
    hdrs = ["runtime.h"],
    visibility = ["//:kernels_and_above"],
    deps = [
        ":launch",
        "//kernels:status",
        "//kernels:tensor",
        "@conda//:cudart",
    ],
)
