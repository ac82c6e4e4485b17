"""`moeroute serve`, which is the package's own moeroute-server."""

import os
import sys
from pathlib import Path
from typing import NoReturn

SERVER = Path(__file__).parents[1] / "moeroute-server"


def exec_server(flags: list[str] | None = None) -> NoReturn:
    os.execv(SERVER, [str(SERVER), *(sys.argv[1:] if flags is None else flags)])
