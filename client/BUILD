load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "client",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "router.h",
            "shared_memory.h",
        ],
    ),
    hdrs = [
        "router.h",
        "shared_memory.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//kernels/engine",
        "//memory",
        "//memory:descriptor_socket",
        "//proto:wire",
    ],
    alwayslink = True,  # Into //:libmoeroute.so.
)
