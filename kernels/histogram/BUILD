load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

cuda_library(
    name = "cuda",
    srcs = ["bins_cuda.cu"],
    hdrs = [
        "bins.h",
    ],
    deps = [
        "//kernels:element",
        "//kernels/cuda:launch",
    ],
)

cc_library(
    name = "histogram",
    srcs = ["histogram.cc"],
    hdrs = ["histogram.h"],
    visibility = ["//:__pkg__"],
    deps = [
        ":cuda",
        "//kernels/engine",
    ],
    alwayslink = True,  # Into //:libmoeroute.so.
)
