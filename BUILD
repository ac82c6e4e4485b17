load("@rules_cc//cc:defs.bzl", "cc_binary")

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
