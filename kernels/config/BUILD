load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//kernels:__subpackages__"])

# RouterConfig without its readers, which check their result by the operators' rules.
cc_library(
    name = "struct",
    hdrs = ["router_config.h"],
    deps = ["//kernels:tensor"],
)

cc_library(
    name = "config",
    srcs = glob(["*.cc"]),
    hdrs = [
        "model_families.h",
        "model_json.h",
        "read_router.h",
    ],
    visibility = [
        "//client:__subpackages__",
        "//kernels:__subpackages__",
    ],
    deps = [
        "//kernels:printable",
        "//kernels/topk",
    ],
    alwayslink = True,  # Into //:libmoeroute.so.
)
