load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

cuda_library(
    name = "cuda",
    srcs = ["verdict_cuda.cu"],
    hdrs = [
        "verdict.h",
        "verdict_cuda.h",
    ],
    deps = [
        "//kernels/cuda:launch",
        "//kernels/select",
    ],
)

cc_library(
    name = "compare",
    srcs = ["compare.cc"],
    hdrs = ["compare.h"],
    visibility = ["//:__pkg__"],
    deps = [
        ":cuda",
        "//kernels/engine",
    ],
    alwayslink = True,  # Into //:libmoeroute.so.
)
