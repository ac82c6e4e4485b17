# What building and running moeroute needs. After editing, run ./run lock.
channels: [conda-forge]
dependencies:
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cuda-version=12.9
  - cuda-nvcc-impl
  - cuda-cudart-static
  - libgrpc=1.83 # Earlier ones receive the whole of a message that is too large.
  - libprotobuf
  - libabseil
  - spdlog
  - gtest
  - gmock
  - libhwy
  - rapidjson
  - prometheus-cpp
  - nanobind
  - patchelf>=0.18
  - wheel
  - python=3.12
  - numpy
  - ml_dtypes
  - safetensors
  - pyyaml
