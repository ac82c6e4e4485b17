load("@rules_cc//cc:defs.bzl", "cc_binary")

package_group(
    name = "product",
    packages = ["//..."],
)

# The client and the embeddable server, for programs built without Bazel.
cc_binary(
    name = "libmoeroute.so",
    linkopts = [
        "-Wl,--no-undefined",
        "-Wl,-soname,libmoeroute.so",
    ],
    linkshared = True,
    deps = [
        "//client",
        "//server",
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
