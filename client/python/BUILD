load("@rules_cc//cc:defs.bzl", "cc_binary")

ABIS = [
    "abi3",
    "cpython-311-x86_64-linux-gnu",
]

SOURCES = glob([
    "moeroute/**/*.py",
    "moeroute/*.pyi",
]) + [
    "moeroute/py.typed",
    "moeroute/_native.abi3.so",
]

# Only the wheel has the second.
[
    cc_binary(
        name = "moeroute/_native.%s.so" % abi,
        srcs = glob([
            "native/*.cc",
            "native/*.h",
        ]),
        copts = ["-fvisibility=hidden"],
        linkopts = ["-Wl,--exclude-libs,ALL"],
        linkshared = True,
        tags = [] if abi == "abi3" else ["manual"],
        visibility = ["//:__pkg__"],
        deps = [
            "//:moeroute",
            "//server:version",
            "@conda//:nanobind_" + abi,
        ],
    )
    for abi in ABIS
]

# The importable package is bazel-bin/client/python/site/moeroute.
genrule(
    name = "python",
    srcs = SOURCES + [
        "//:libmoeroute.so",
        "//proto:routing.proto",
        "//server:moeroute-server",
    ],
    outs = ["site/" + file for file in SOURCES] + [
        "site/moeroute/lib/libmoeroute.so",
        "site/moeroute/routing.proto",
        "site/moeroute/moeroute-server",
    ],
    cmd = "from=($(SRCS)); to=($(OUTS)); for i in $${!from[@]}; do cp $${from[i]} $${to[i]}; done",
    visibility = ["//:__pkg__"],
)
