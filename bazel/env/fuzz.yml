# What only ./run fuzz needs. After editing, run ./run lock.
channels: [conda-forge]
dependencies:
  - clang-22
  - compiler-rt22
