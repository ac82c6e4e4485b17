# Apart from build.yml, since it needs an older Abseil than gRPC. After editing, run ./run lock.
channels: [conda-forge]
dependencies:
  - bazel=7.7.1
