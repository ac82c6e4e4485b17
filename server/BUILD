load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

KERNEL_HEADERS = [
    "lane/resident_kernel.h",
    "lane/step_kernels.h",
    "lane/tally.h",
]

COMMAND = [
    "command.cc",
    "command.h",
    "logging.cc",
    "logging.h",
]

cuda_library(
    name = "lane_kernels",
    srcs = glob(["lane/*.cu"]),
    hdrs = KERNEL_HEADERS,
    deps = [
        "//kernels/route:fused",
        "//proto:mailbox",
    ],
)

# Only server.h is public.
cc_library(
    name = "server",
    srcs = glob(
        ["**/*.cc"],
        exclude = COMMAND + ["main.cc"],
    ),
    hdrs = glob(
        ["**/*.h"],
        exclude = COMMAND + KERNEL_HEADERS,
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":lane_kernels",
        "//kernels/engine",
        "//memory",
        "//memory:descriptor_socket",
        "//proto:health",
        "//proto:wire",
        "@conda//:grpc++_reflection",
        "@conda//:prometheus",
        "@conda//:spdlog",
    ],
    alwayslink = True,  # Into //:libmoeroute.so.
)

cc_library(
    name = "command",
    srcs = [file for file in COMMAND if file != "command.h"],
    hdrs = ["command.h"],
    visibility = ["//tests:__pkg__"],
    deps = [":server"],
)

cc_binary(
    name = "moeroute-server",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [":command"],
)
