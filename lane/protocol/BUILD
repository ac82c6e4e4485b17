load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//lane:users"])

HOST_HEADERS = [
    "inputs.h",
    "layout.h",
    "version.h",
]

MAILBOX = [
    "mailbox.h",
    "word.h",
]

cc_library(
    name = "mailbox",
    hdrs = MAILBOX,
    deps = ["//kernels:element"],
)

# What host threads and kernels both compile.
cc_library(
    name = "protocol",
    hdrs = glob(
        ["*.h"],
        exclude = HOST_HEADERS + MAILBOX,
    ),
    deps = [":mailbox"],
)

genrule(
    name = "source_digest",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    outs = ["source_digest.h"],
    cmd = "echo \"inline constexpr unsigned long kSourceDigest = 0x$$(cat $(SRCS) | sha256sum | head -c 16);\" >$@",
)

cc_library(
    name = "layout",
    srcs = glob(["*.cc"]) + ["source_digest.h"],
    hdrs = HOST_HEADERS,
    deps = [
        ":protocol",
        "//kernels/engine",
        "//lane:options",
    ],
)
