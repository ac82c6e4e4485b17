load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

cc_library(
    name = "session",
    srcs = [
        "reaper.cc",
        "session.cc",
        "session_listener.cc",
        "tickets.cc",
    ],
    hdrs = [
        "reaper.h",
        "session.h",
        "session_listener.h",
        "tickets.h",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//kernels/engine",
        "//memory",
        "//memory:descriptor_socket",
        "//proto:wire",
        "@conda//:spdlog",
    ],
)

cuda_library(
    name = "lane_kernels",
    srcs = glob(["lane/*.cu"]),
    hdrs = [
        "lane/resident_kernel.h",
        "lane/step_kernels.h",
    ],
    deps = [
        "//kernels/route:fused",
        "//proto:mailbox",
    ],
)

cc_library(
    name = "server",
    srcs = glob(
        [
            "lane/*.cc",
            "lane/*.h",
        ],
        exclude = ["lane/*kernel*.h"],
    ) + [
        "executor.cc",
        "executor.h",
        "server.cc",
        "service.cc",
        "service.h",
    ],
    hdrs = [
        "parts.h",
        "server.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":lane_kernels",
        ":session",
        "//proto:health",
        "@conda//:grpc++_reflection",
    ],
    alwayslink = True,  # Into //:libmoeroute.so.
)

cc_binary(
    name = "moeroute-server",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [":server"],
)
