load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

package(default_visibility = ["//kernels:__subpackages__"])

cc_library(
    name = "product",
    hdrs = ["product.h"],
    deps = ["//kernels:element"],
)

cc_library(
    name = "gate",
    srcs = ["gate.cc"],
    hdrs = ["gate.h"],
    deps = [
        ":stage",
        "//kernels:operator_kit",
    ],
)

cc_library(
    name = "cpu",
    srcs = ["product_cpu.cc"],
    hdrs = ["product_cpu.h"],
    deps = [
        ":product",
        "//kernels/select:vector_math",
    ],
)

cc_library(
    name = "tiles",
    textual_hdrs = glob(["*.cuh"]),
    deps = [
        ":product",
        "//kernels/cuda:launch",
    ],
)

cuda_library(
    name = "cuda",
    srcs = ["product_cuda.cu"],
    hdrs = ["product_cuda.h"],
    deps = [
        ":hopper",
        ":tiles",
    ],
)

cuda_library(
    name = "hopper",
    srcs = ["hopper_cuda.cu"],
    hdrs = ["hopper_cuda.h"],
    gencode = ["arch=compute_90a,code=sm_90a"],
    deps = [":tiles"],
)

cc_library(
    name = "stage",
    srcs = ["stage.cc"],
    hdrs = ["stage.h"],
    visibility = ["//:kernels_and_above"],
    deps = [
        ":cpu",
        ":cuda",
        "//kernels/select:stage",
    ],
)
