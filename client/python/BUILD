load("@rules_cc//cc:defs.bzl", "cc_binary")

SOURCES = glob([
    "moeroute/*.py",
    "moeroute/*.pyi",
]) + ["moeroute/py.typed"]

cc_binary(
    name = "moeroute/_native.so",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["-fvisibility=hidden"],
    linkopts = ["-Wl,--exclude-libs,ALL"],
    linkshared = True,
    deps = [
        "//client",
        "//server",
        "@conda//:nanobind",
    ],
)

# The importable package is bazel-bin/client/python/site/moeroute.
genrule(
    name = "python",
    srcs = SOURCES + ["moeroute/_native.so"],
    outs = ["site/" + file for file in SOURCES + ["moeroute/_native.so"]],
    cmd = "cp $(SRCS) $(RULEDIR)/site/moeroute",
    visibility = ["//:product"],
)
