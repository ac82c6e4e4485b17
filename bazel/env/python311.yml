# The oldest Python that the wheel serves. After editing, run ./run lock.
channels: [conda-forge]
dependencies:
  - python=3.11
