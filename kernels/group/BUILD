load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

package(default_visibility = ["//kernels:__subpackages__"])

cc_library(
    name = "group",
    hdrs = ["group.h"],
    deps = ["//kernels:element"],
)

cc_library(
    name = "cpu",
    srcs = ["group_cpu.cc"],
    hdrs = ["group_cpu.h"],
    deps = [
        ":group",
        "@conda//:absl",
        "@conda//:hwy",
    ],
)

cc_library(
    name = "block_group",
    hdrs = ["tuning.h"],
    textual_hdrs = glob(["*.cuh"]),
    deps = [
        ":group",
        "//kernels/cuda:launch",
    ],
)

cuda_library(
    name = "cuda",
    srcs = ["group_cuda.cu"],
    hdrs = ["group_cuda.h"],
    deps = [":block_group"],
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
