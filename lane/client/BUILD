load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

package(default_visibility = [
    "//client:__pkg__",
    "//tests:__pkg__",
])

# ThreadSanitizer's test compiles these again.
exports_files(
    [
        "exchange.cc",
        "merged_lane.cc",
        "owner.cc",
        "plain_lane.cc",
    ],
    visibility = ["//tests:__pkg__"],
)

cuda_library(
    name = "kernels",
    srcs = glob(["*.cu"]),
    hdrs = ["call_kernels.h"],
    deps = [
        ":grid_team",
        "//kernels/route:fused",
        "//lane/protocol",
    ],
)

cc_library(
    name = "grid_team",
    textual_hdrs = ["grid_team.cuh"],
    visibility = ["//visibility:private"],
)

cc_library(
    name = "client",
    srcs = glob(["*.cc"]),
    hdrs = glob(
        ["*.h"],
        exclude = ["call_kernels.h"],
    ),
    deps = [
        ":kernels",
        "//lane:options",
        "//lane/protocol:layout",
        "//memory",
        "//memory:descriptor_socket",
        "//transport",
    ],
)
