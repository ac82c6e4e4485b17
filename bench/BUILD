load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "moeroute-bench",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//:__pkg__"],
    deps = [
        "//tests:support",
        "@conda//:hwy",
    ],
)
