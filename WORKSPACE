workspace(name = "moeroute")

load("//bazel:conda.bzl", "conda_env")
load("//bazel:offline.bzl", "offline_repositories")

offline_repositories()

conda_env(name = "conda")

register_toolchains("@conda//:toolchain")
