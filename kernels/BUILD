load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//:kernels_and_above"])

# Types that public headers use.
cc_library(
    name = "tensor",
    srcs = ["tensor.cc"],
    hdrs = [
        "declare_operator.h",
        "dtype.h",
        "names.h",
        "options.h",
        "size_limits.h",
        "tensor.h",
    ],
    deps = ["@conda//:absl"],
)

cc_library(
    name = "status",
    srcs = ["interruption.cc"],
    hdrs = [
        "interruption.h",
        "status.h",
    ],
    deps = ["@conda//:absl"],
)

cc_library(
    name = "printable",
    hdrs = ["printable.h"],
    deps = ["@conda//:absl"],
)

cc_library(
    name = "element",
    hdrs = [
        "dtype.h",
        "element.h",
        "options.h",
        "partition.h",
        "size_limits.h",
    ],
)

cc_library(
    name = "pipeline",
    srcs = ["pipeline.cc"],
    hdrs = ["pipeline.h"],
    deps = [
        ":element",
        "//kernels/cuda:runtime",
    ],
)

# What an operator is written with.
cc_library(
    name = "operator_kit",
    srcs = [
        "checker.cc",
        "fields.cc",
    ],
    hdrs = [
        "checker.h",
        "fields.h",
    ],
    deps = [
        ":status",
        ":tensor",
        "//kernels/select:stage",
        "//kernels/spread:stage",
    ],
)
