package_group(
    name = "product",
    packages = ["//..."],
)

# The client and the embeddable server, for programs built without Bazel.
cc_shared_library(
    name = "moeroute",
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
        ":moeroute",
        "//bench:moeroute-bench",
        "//client/python",
        "//server:moeroute-server",
        "//tests:moeroute-tests",
    ],
)
