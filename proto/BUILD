load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:rules.bzl", "cc_grpc_library")

package(default_visibility = ["//:product"])

exports_files(["routing.proto"])

cc_grpc_library(
    name = "routing",
    src = "routing.proto",
)

# Nothing calls it, but reflection needs the descriptor to list gRPC's own health service.
cc_grpc_library(
    name = "health",
    src = "health.proto",
    alwayslink = True,
)

cc_library(
    name = "wire",
    srcs = [
        "address.cc",
        "convert.cc",
        "lane_layout.cc",
        "pem.cc",
    ],
    hdrs = [
        "address.h",
        "convert.h",
        "lane_layout.h",
        "pem.h",
        "secret.h",
        "tls.h",
        "wire_limits.h",
    ],
    deps = [
        ":mailbox",
        ":routing",
        "//kernels/engine",
    ],
)

cc_library(
    name = "mailbox",
    hdrs = [
        "mailbox.h",
        "ring.h",
    ],
    deps = ["//kernels:element"],
)
