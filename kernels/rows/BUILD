load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

package(default_visibility = ["//kernels:__subpackages__"])

cc_library(
    name = "arguments",
    hdrs = [
        "rows_cuda.h",
        "scatter.h",
        "sum.h",
    ],
    deps = [
        "//kernels:element",
        "//kernels/cuda:launch",
    ],
)

cc_library(
    name = "cpu",
    srcs = ["rows_cpu.cc"],
    hdrs = ["rows_cpu.h"],
    copts = ["-O3"],
    deps = [":arguments"],
)

[cuda_library(
    name = kernel + "_cuda",
    srcs = [kernel + "_cuda.cu"],
    hdrs = [],
    deps = [":arguments"],
) for kernel in [
    "scatter",
    "sum",
]]

cc_library(
    name = "rows",
    srcs = [
        "combine.cc",
        "permute.cc",
        "stage.cc",
        "stage.h",
    ],
    hdrs = ["rows.h"],
    deps = [
        ":cpu",
        ":scatter_cuda",
        ":sum_cuda",
        "//kernels:operator_kit",
    ],
)
