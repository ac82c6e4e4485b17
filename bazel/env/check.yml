# What only ./run test and ./run lint need. After editing, run ./run lock.
channels: [conda-forge]
dependencies:
  - python=3.12
  - numpy
  - ml_dtypes
  - safetensors
  - pytest
  - matplotlib-base
  - pytorch-cpu
  - nomkl
  - transformers>=5
  - grpcio
  - protobuf
  - grpcurl
  - clang-tools=22
  - clang-22
  - buildifier
  - ruff
  - mypy
  - shellcheck
  - cmake
  - ninja
  - prometheus
  - kustomize
  - docker-compose
  - pyyaml
