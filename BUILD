load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//bazel:rules.bzl", "cc_headers")

exports_files(["pyproject.toml"])

# The folders are layers: kernels, memory, transport, lane, and then client and server side by side.
# Each uses only those before it.
package_group(
    name = "above_transport",
    packages = [
        "//bench",
        "//client/...",
        "//lane/...",
        "//server",
        "//tests",
    ],
)

package_group(
    name = "above_memory",
    includes = [":above_transport"],
    packages = ["//transport"],
)

package_group(
    name = "kernels_and_above",
    includes = [":above_memory"],
    packages = [
        "//kernels/...",
        "//memory",
    ],
)

# Who may use the client or the server: any program, but none of the layers.
package_group(
    name = "programs",
    packages = [
        "-//client",
        "-//kernels/...",
        "-//lane/...",
        "-//memory",
        "-//server",
        "-//transport",
        "public",
    ],
)

IN_THE_LIBRARY = [
    "//client",
    "//kernels/compare",
    "//kernels/histogram",
    "//kernels/ragged",
    "//server",
]

# The client and the embeddable server. The wheel and the bundle have the kernels only here.
cc_binary(
    name = "libmoeroute.so",
    linkopts = [
        "-Wl,-soname,libmoeroute.so",
        "-Wl,-Bsymbolic-functions",
        "-Wl,--exclude-libs,libcudart_static.a",  # Its host may have another.
    ],
    linkshared = True,
    visibility = ["//client/python:__pkg__"],
    deps = IN_THE_LIBRARY,
)

cc_headers(
    name = "headers",
    deps = IN_THE_LIBRARY,
)

# What the project's own programs link to.
cc_library(
    name = "moeroute",
    srcs = [":libmoeroute.so"],
    linkopts = ["-Wl,-rpath,$$ORIGIN/lib"],  # Where the Python package has it.
    visibility = [
        "//bench:__pkg__",
        "//client/python:__pkg__",
        "//server:__pkg__",
        "//tests:__pkg__",
    ],
    deps = [
        ":headers",
        "@conda//:cudart",
        "@conda//:grpc++_reflection",
        "@conda//:hwy",
        "@conda//:prometheus",
        "@conda//:spdlog",
    ],
)

# What deploy/bundle.sh packs.
filegroup(
    name = "bundled",
    testonly = True,
    srcs = [
        ":libmoeroute.so",
        "//bench:moeroute-bench",
        "//client/python",
        "//server:moeroute-server",
        "//tests:moeroute-tests",
    ],
)
