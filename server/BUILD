load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

cc_library(
    name = "session",
    srcs = [
        "reaper.cc",
        "session.cc",
        "session_listener.cc",
    ],
    hdrs = [
        "reaper.h",
        "session.h",
        "session_listener.h",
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
    name = "answer",
    srcs = ["answer.cu"],
    hdrs = ["answer.h"],
    deps = [
        "//kernels/cuda:launch",
        "//proto:mailbox",
    ],
)

cc_library(
    name = "server",
    srcs = [
        "executor.cc",
        "executor.h",
        "lane_poller.cc",
        "lane_poller.h",
        "served_lane.cc",
        "served_lane.h",
        "server.cc",
        "service.cc",
        "service.h",
    ],
    hdrs = ["server.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":answer",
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
