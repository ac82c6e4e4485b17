load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

package(default_visibility = ["//kernels:__subpackages__"])

cc_library(
    name = "fused",
    hdrs = ["tuning.h"],
    textual_hdrs = ["fused.cuh"],
    visibility = ["//lane:__subpackages__"],
    deps = [
        "//kernels/group:block_group",
        "//kernels/select:warp_select",
    ],
)

cuda_library(
    name = "fused_cuda",
    srcs = ["fused_cuda.cu"],
    hdrs = ["fused_cuda.h"],
    deps = [":fused"],
)

cc_library(
    name = "route",
    srcs = [
        "fields.cc",
        "route.cc",
    ],
    hdrs = ["route.h"],
    deps = [
        "//kernels/align",
        "//kernels/balanced",
        "//kernels/dispatch",
        "//kernels/gate",
        "//kernels/placement",
        "//kernels/rows",
        "//kernels/topk",
    ],
)
