"""Who can reach a server: uids, TLS, and containers' namespaces."""

import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import moeroute

LOGITS = np.float32([[0, 1]])


def expect_service(address, **options):
    with moeroute.connect(address, timeout=5, **options) as router:
        assert router.topk_softmax(LOGITS, topk=1).ids.item() == 1


def test_the_sockets_are_private(tmp_path):
    with moeroute.serve(f"unix:{tmp_path}/new/s"):
        modes = [
            path.stat().st_mode & 0o777 for path in (tmp_path / "new", *tmp_path.glob("new/*"))
        ]
    assert modes == [0o700, 0o600, 0o600]


def test_peers_are_checked_by_uid_on_both_sockets():
    if os.geteuid() != 0:
        pytest.skip("needs root, to become other users")
    program = """
import os, socket, sys, numpy, moeroute
os.setuid(int(sys.argv[1]))
with socket.socket(socket.AF_UNIX) as calls:
    calls.connect(sys.argv[2])
    print("gRPC speaks" if calls.recv(1) else "gRPC hangs up")
print(moeroute.connect("unix:" + sys.argv[2]).topk_softmax(numpy.float32([[0, 1]]), topk=1).ids)
"""
    with (
        tempfile.TemporaryDirectory() as folder,
        moeroute.serve(f"unix:{folder}/new/s", allow_uids=[20001]),
    ):
        os.chmod(folder, 0o755)
        allowed, refused = (
            subprocess.run(
                [sys.executable, "-c", program, uid, f"{folder}/new/s"],
                capture_output=True,
                text=True,
                check=False,
            )
            for uid in ("20001", "20002")
        )
    assert allowed.stdout == "gRPC speaks\n[[1]]\n"
    assert refused.stdout == "gRPC hangs up\n"
    assert "PermissionError" in refused.stderr
    assert "allow_uids, got 20002" in refused.stderr


def test_tcp_off_loopback_needs_tls_or_consent():
    with pytest.raises(
        ValueError, match=r"on loopback unless TLS or insecure is given, got 0\.0\.0\.0:0"
    ):
        moeroute.serve("0.0.0.0:0")
    with moeroute.serve("0.0.0.0:0", insecure=True) as server:
        expect_service(server.addresses[0].replace("0.0.0.0", "127.0.0.1"))


def test_a_dns_name_spreads_a_routers_calls_over_its_servers():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6, for localhost's second address")

    def was_called(server):
        with urllib.request.urlopen(f"http://{server.metrics_address}/metrics") as reply:
            return b'calls_total{method="TopkSoftmax"} 0\n' not in reply.read()

    with moeroute.serve("127.0.0.1:0", devices="cpu", metrics=0) as first:
        port = first.addresses[0].rpartition(":")[2]
        with (
            moeroute.serve(f"[::1]:{port}", devices="cpu", metrics=0) as second,
            moeroute.connect(f"dns:///localhost:{port}") as router,
        ):
            assert not was_called(first)
            assert {router.topk_softmax(LOGITS, topk=1).ids.item() for _ in range(500)} == {1}
            assert was_called(first)
            assert was_called(second)


@pytest.fixture
def issue(tmp_path):
    def issue(name, ca=None):
        signer = ["-CA", ca.certificate, "-CAkey", ca.key] if ca else []
        files = (tmp_path / f"{name}.crt", tmp_path / f"{name}.key")
        options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        options += " -addext subjectAltName=IP:127.0.0.1"
        subprocess.check_call(
            [
                "openssl",
                *options.split(),
                "-subj",
                f"/CN={name}",
                *signer,
                "-out",
                files[0],
                "-keyout",
                files[1],
            ]
        )
        return moeroute.Tls(*files, ca.certificate if ca else files[0])

    return issue


def test_tls_needs_a_client_certificate_of_the_right_ca(issue, start_server):
    ca = issue("ca")
    flags = [f"--tls_{name}={path}" for name, path in issue("server", ca)._asdict().items()]
    address = start_server("--listen=127.0.0.1:0", *flags).after("listening on ")
    client = issue("client", ca)
    expect_service(address, tls=client)
    for tls in (None, issue("stranger")._replace(ca=ca.certificate)):
        with pytest.raises(ConnectionError):
            expect_service(address, tls=tls)
    for path in map(Path, client):  # As an editor on Windows saves them.
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    expect_service(address, tls=client)


def test_bad_tls_files_are_named(issue):
    good = issue("ca")
    for tls, message in [
        (
            good._replace(key=""),
            'tls_key must be a PEM file with a PRIVATE KEY, got "", which cannot be opened',
        ),
        (
            good._replace(ca=good.key),
            "tls_ca must be a PEM file with a CERTIFICATE, .* no such PEM block",
        ),
        (good._replace(key=issue("other").key), "tls_key is not that of tls_certificate"),
    ]:
        with pytest.raises((ValueError, ConnectionError), match=message):
            moeroute.serve("127.0.0.1:0", tls=tls)


def test_containers_need_share_only_the_sockets_folder(start_server, tmp_path, device):
    mounts = (
        f"mount --bind {tmp_path} /mnt && mount -t tmpfs none /tmp && mount -t tmpfs none /dev/shm"
    )
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    contained = [
        "unshare",
        *user,
        "--pid",
        "--ipc",
        "--mount",
        "--mount-proc",
        "--kill-child=SIGTERM",
        "sh",
        "-c",
        f'{mounts} && exec "$@"',
        "-",
    ]
    if subprocess.call([*contained, sys.executable, "-c", "import moeroute"]) != 0:
        pytest.skip("needs leave to make namespaces, and a package that is not in /tmp")
    start_server("--listen=unix:/mnt/s", prefix=contained).after("listening on ")
    program = f"""
import torch, moeroute
router = moeroute.connect("unix:/mnt/s")
plan = router.plan(moeroute.RouterConfig(num_experts=2, topk=1))
logits = torch.tensor([[0.0, 1.0]], device="{device}")
lane = router.lane([plan], max_tokens=1, device=logits.device, timeout_ms=10_000)
print(plan.route(logits).ids.item(), lane.route(plan, logits).ids.item(), lane.stats().served)
"""
    assert (
        subprocess.check_output([*contained, sys.executable, "-c", program], text=True) == "1 1 1\n"
    )
