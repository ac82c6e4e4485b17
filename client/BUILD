load("@rules_cc//cc:defs.bzl", "cc_library")

# Only lane.h, router.h and shared_memory.h are public.
cc_library(
    name = "client",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:programs"],
    deps = [
        "//kernels/config",
        "//kernels/engine",
        "//lane:options",
        "//lane/client",
        "//memory",
        "//memory:descriptor_socket",
        "//transport",
    ],
    alwayslink = True,  # Into //:libmoeroute.so.
)
