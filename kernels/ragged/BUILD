load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

cuda_library(
    name = "cuda",
    srcs = ["tables_cuda.cu"],
    hdrs = [
        "tables.h",
    ],
    deps = [
        "//kernels:element",
        "//kernels/cuda:launch",
    ],
)

cc_library(
    name = "ragged",
    srcs = ["ragged.cc"],
    hdrs = ["ragged.h"],
    visibility = ["//:__pkg__"],
    deps = [
        ":cuda",
        "//kernels/engine",
    ],
    alwayslink = True,  # Into //:libmoeroute.so.
)
