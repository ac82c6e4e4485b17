import contextlib
import os
import signal
import subprocess
import tempfile
from types import SimpleNamespace

import pytest
import torch

import moeroute
from moeroute._cli.serve import SERVER


def pytest_addoption(parser):
    parser.addoption(
        "--model-configs", help="a folder of config files to compare with transformers"
    )


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c():
    """A shell starts its background jobs with it ignored, and some tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        expected = int(os.environ.get("MOEROUTE_TEST_GPUS", os.path.exists("/dev/nvidiactl")))
        assert not expected, "torch sees no GPU; set MOEROUTE_TEST_GPUS=0 to skip its tests"
        pytest.skip("needs a GPU, and this machine has none")


@contextlib.contextmanager
def running_server(*flags, prefix=()):
    """moeroute-server, on every GPU or else on the CPU. `after` reads its log up to some words."""
    with (
        subprocess.Popen([*prefix, SERVER, *flags], stdout=subprocess.PIPE, text=True) as process,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(process.kill if prefix else process.terminate)

        def after(words):
            return next(line for line in process.stdout if words in line).split(words)[1].strip()

        yield SimpleNamespace(process=process, after=after)


@pytest.fixture
def start_server():
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(running_server(*flags, **options))


@pytest.fixture(scope="session")
def server():
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(f"--listen=unix:{folder}/s,127.0.0.1:0") as running,
    ):
        yield SimpleNamespace(
            unix=running.after("listening on "), tcp=running.after("listening on ")
        )


@pytest.fixture(params=["local", "unix", "tcp"])
def router(request, server):
    with (
        moeroute.local()
        if request.param == "local"
        else moeroute.connect(getattr(server, request.param)) as router
    ):
        yield router
