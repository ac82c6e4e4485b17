load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cuda_library")

cuda_library(
    name = "doorbell",
    srcs = ["lane/doorbell.cu"],
    hdrs = ["lane/doorbell.h"],
    deps = [
        "//kernels/cuda:launch",
        "//proto:mailbox",
    ],
)

cc_library(
    name = "client",
    srcs = glob(
        [
            "*.cc",
            "*.h",
            "lane/*.cc",
            "lane/*.h",
        ],
        exclude = [
            "lane.h",
            "lane/doorbell.h",
            "router.h",
            "shared_memory.h",
        ],
    ),
    hdrs = [
        "lane.h",
        "router.h",
        "shared_memory.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":doorbell",
        "//kernels/engine",
        "//memory",
        "//memory:descriptor_socket",
        "//proto:wire",
    ],
    alwayslink = True,  # Into //:libmoeroute.so.
)
