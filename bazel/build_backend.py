"""Lets pip build from source (PEP 517), through ./run."""

import os
import shutil
import subprocess
from pathlib import Path


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    # pip's isolation would hide the toolchain's own Python packages.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    try:
        subprocess.run(["./run", "dist", "--wheel"], check=True, env=environment)
    finally:
        subprocess.run(["./run", "bazel", "shutdown"], check=False, env=environment)
    (wheel,) = Path("dist").glob("moeroute-*.whl")
    shutil.copy(wheel, wheel_directory)
    return wheel.name
