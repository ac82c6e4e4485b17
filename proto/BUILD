load("//bazel:rules.bzl", "cc_grpc_library")

package(default_visibility = [
    "//server:__pkg__",
    "//transport:__pkg__",
])

exports_files(["routing.proto"])

cc_grpc_library(
    name = "routing",
    src = "routing.proto",
)

# Nothing calls it, but reflection needs the descriptor to list gRPC's own health service.
cc_grpc_library(
    name = "health",
    src = "health.proto",
)
