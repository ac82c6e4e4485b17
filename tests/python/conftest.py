import contextlib
import os
import subprocess
import tempfile
from types import SimpleNamespace

import pytest
import torch

import moeroute


def pytest_addoption(parser):
    parser.addoption(
        "--model-configs", help="a folder of config files to compare with transformers"
    )


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and this machine has none")


@pytest.fixture(scope="session")
def server():
    """moeroute-server, on every GPU or else on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        command = [os.environ["MOEROUTE_SERVER"], f"--listen=unix:{folder}/s,127.0.0.1:0"]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(process.terminate)
            addresses = (
                line.split("listening on ")[1].strip()
                for line in process.stdout
                if "listening on " in line
            )
            yield SimpleNamespace(unix=next(addresses), tcp=next(addresses))


@pytest.fixture(params=["local", "unix", "tcp"])
def router(request, server):
    with (
        moeroute.local()
        if request.param == "local"
        else moeroute.connect(getattr(server, request.param)) as router
    ):
        yield router
