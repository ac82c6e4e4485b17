import subprocess
import sys


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "moeroute", *arguments], capture_output=True, text=True, check=False
    )
