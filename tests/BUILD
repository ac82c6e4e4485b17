load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("//bazel:rules.bzl", "cuda_library")

# It saves two fifths of the compile time. Tests spend their run time in the libraries.
QUICK_TO_BUILD = ["-Og"]

cc_library(
    name = "reference",
    srcs = glob(["reference/*.cc"]),
    hdrs = glob(["reference/*.h"]),
    deps = ["//:moeroute"],
)

cc_library(
    name = "support",
    srcs = glob(["support/*.cc"]),
    hdrs = glob(["support/*.h"]),
    visibility = ["//bench:__pkg__"],
    deps = [":reference"],
)

cc_library(
    name = "generator",
    srcs = ["conformance/generator.cc"],
    hdrs = ["conformance/generator.h"],
    deps = [":support"],
)

cc_library(
    name = "fuzz_targets",
    srcs = glob(
        ["fuzz/*.cc"],
        exclude = ["fuzz/fuzzer.cc"],
    ),
    hdrs = glob(["fuzz/*.h"]),
    copts = QUICK_TO_BUILD,
    deps = [":generator"],
)

# With --config=fuzz.
cc_binary(
    name = "fuzzer",
    srcs = ["fuzz/fuzzer.cc"],
    linkopts = ["-fsanitize=fuzzer"],
    tags = ["manual"],  # It needs --config=fuzz.
    deps = [":fuzz_targets"],
)

cuda_library(
    name = "new_stage",
    srcs = ["support/negate.cu"],
    hdrs = ["support/negate.h"],
    deps = ["//kernels/cuda:launch"],
)

cc_test(
    name = "moeroute-tests",
    size = "large",
    srcs = glob(
        [
            "*.cc",
            "conformance/*",
            "lanes/*",
            "service/*",
        ],
        exclude = ["conformance/generator.*"],
    ),
    copts = QUICK_TO_BUILD,
    data = ["//server:moeroute-server"],
    env = {"MOEROUTE_SERVER": "$(rootpath //server:moeroute-server)"},
    visibility = ["//:__pkg__"],
    deps = [
        ":fuzz_targets",
        ":new_stage",
        ":support",
        "//server:command",
        "@conda//:gtest",
        "@conda//:hwy",
        "@conda//:spdlog",
    ],
)

# ThreadSanitizer cannot see into the prebuilt gRPC, so this has the parts of a lane that need none.
cc_test(
    name = "races",
    size = "small",
    srcs = glob(["races/*.cc"]) + [
        "//lane/client:exchange.cc",
        "//lane/client:merged_lane.cc",
        "//lane/client:owner.cc",
        "//lane/client:plain_lane.cc",
        "//lane/server:poller.cc",
        "//lane/server:served_lane.cc",
    ],
    copts = QUICK_TO_BUILD + [
        "-fsanitize=thread",
        "-includebazel/prebuilt_abi.h",
    ],
    linkopts = ["-fsanitize=thread"],
    deps = [
        ":support",
        "@conda//:gtest",
    ],
)
