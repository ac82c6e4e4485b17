load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

package(default_visibility = ["//kernels:__subpackages__"])

cc_library(
    name = "spread",
    hdrs = ["spread.h"],
    deps = ["//kernels:element"],
)

cc_library(
    name = "cpu",
    srcs = ["spread_cpu.cc"],
    hdrs = ["spread_cpu.h"],
    deps = [":spread"],
)

cc_library(
    name = "block_spread",
    hdrs = ["tuning.h"],
    textual_hdrs = ["block_spread.cuh"],
    deps = [
        ":spread",
        "//kernels/cuda:launch",
    ],
)

cuda_library(
    name = "cuda",
    srcs = ["spread_cuda.cu"],
    hdrs = ["spread_cuda.h"],
    deps = [":block_spread"],
)

cc_library(
    name = "stage",
    srcs = ["stage.cc"],
    hdrs = ["stage.h"],
    visibility = ["//:kernels_and_above"],
    deps = [
        ":cpu",
        ":cuda",
        "//kernels:pipeline",
    ],
)
