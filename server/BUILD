load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

COMMAND = [
    "command.cc",
    "command.h",
    "logging.cc",
    "logging.h",
]

# Only server.h is public.
cc_library(
    name = "server",
    srcs = glob(
        ["**/*.cc"],
        exclude = COMMAND + ["main.cc"],
    ),
    hdrs = glob(
        ["**/*.h"],
        exclude = COMMAND,
    ),
    visibility = ["//:programs"],
    deps = [
        "//kernels/engine",
        "//lane/server",
        "//memory",
        "//memory:descriptor_socket",
        "//proto:health",
        "//transport",
        "@conda//:grpc++_reflection",
        "@conda//:prometheus",
        "@conda//:spdlog",
    ],
    alwayslink = True,  # Into //:libmoeroute.so.
)

genrule(
    name = "version_h",
    srcs = ["//:pyproject.toml"],
    outs = ["version.h"],
    cmd = r"sed -n 's/^version = \(.*\)/namespace moeroute { constexpr auto kVersion = \1; }/p' $< >$@",
)

cc_library(
    name = "version",
    hdrs = ["version.h"],
    visibility = ["//client/python:__pkg__"],
)

cc_library(
    name = "command",
    srcs = [file for file in COMMAND if file != "command.h"],
    hdrs = ["command.h"],
    visibility = ["//tests:__pkg__"],
    deps = [
        ":version",
        "//:moeroute",
    ],
)

cc_binary(
    name = "moeroute-server",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [":command"],
)
