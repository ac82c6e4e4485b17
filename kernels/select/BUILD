load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

package(default_visibility = ["//kernels:__subpackages__"])

cc_library(
    name = "select",
    hdrs = ["select.h"],
    textual_hdrs = ["scoring-inl.h"],
    deps = ["//kernels:element"],
)

cc_library(
    name = "vector_math",
    textual_hdrs = ["vector_math-inl.h"],
    deps = [
        "//kernels:element",
        "@conda//:hwy",
    ],
)

cc_library(
    name = "cpu",
    srcs = ["select_cpu.cc"],
    hdrs = ["select_cpu.h"],
    textual_hdrs = ["top_keys-inl.h"],
    deps = [
        ":vector_math",
        ":weighing",
    ],
)

cc_library(
    name = "weighing",
    hdrs = ["weighing.h"],
    deps = [":select"],
)

cc_library(
    name = "warp_select",
    hdrs = ["tuning.h"],
    textual_hdrs = glob(
        ["*.cuh"],
        exclude = ["unusual_row.cuh"],
    ),
    deps = [
        ":select",
        "//kernels/cuda:launch",
    ],
)

cuda_library(
    name = "cuda",
    srcs = ["select_cuda.cu"],
    hdrs = ["select_cuda.h"],
    deps = [":warp_select"],
)

cuda_library(
    name = "unusual_cuda",
    srcs = ["unusual_cuda.cu"],
    hdrs = [
        "unusual_cuda.h",
        "unusual_row.cuh",
    ],
    deps = [
        ":warp_select",
        ":weighing",
    ],
)

cc_library(
    name = "stage",
    srcs = ["stage.cc"],
    hdrs = ["stage.h"],
    visibility = ["//:kernels_and_above"],
    deps = [
        ":cpu",
        ":cuda",
        ":unusual_cuda",
        "//kernels/group:stage",
        "//kernels/route:fused_cuda",
    ],
)
