load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "transport",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:above_transport"],
    deps = [
        "//kernels:printable",
        "//kernels/engine",
        "//memory",
        "//memory:descriptor_socket",
        "//proto:routing",
    ],
)
