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

# Only lane.h, router.h and shared_memory.h are public.
cc_library(
    name = "client",
    srcs = glob([
        "*.cc",
        "lane/*.cc",
    ]),
    hdrs = glob(
        [
            "*.h",
            "lane/*.h",
        ],
        exclude = ["lane/doorbell.h"],
    ),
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
