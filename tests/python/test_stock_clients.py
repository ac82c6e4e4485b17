"""Clients that know only the .proto file, or not even that."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

PROTO = Path(__file__).parents[2] / "proto"


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}, which is not on the PATH")


def test_a_generated_grpcio_stub(server, tmp_path, monkeypatch):
    plugin = f"--plugin=protoc-gen-grpc={program('grpc_python_plugin')}"
    subprocess.run(
        [
            program("protoc"),
            f"-I{PROTO}",
            f"--python_out={tmp_path}",
            f"--grpc_out={tmp_path}",
            plugin,
            "routing.proto",
        ],
        check=True,
    )
    monkeypatch.syspath_prepend(tmp_path)
    example = [
        sys.executable,
        PROTO.parent / "examples/stock_client.py",
        server.unix[len("unix:") :],
    ]
    printed = subprocess.check_output(example, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert json.loads(printed) == [[1, 3], [0, 2]]
    messages = importlib.import_module("routing_pb2")
    logits = messages.Tensor(
        dtype=messages.DTYPE_FLOAT32, shape=[1, 4], data=np.float32([1, 3, 2, 3]).tobytes()
    )
    for address in (server.unix, server.tcp):
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            stub = importlib.import_module("routing_pb2_grpc").RoutingStub(channel)
            response = stub.TopkSoftmax(messages.TopkSoftmaxRequest(gating_output=logits, topk=3))
            assert np.frombuffer(response.ids.data, np.int32).tolist() == [1, 3, 2]
            with pytest.raises(grpc.RpcError) as error:
                stub.TopkSoftmax(messages.TopkSoftmaxRequest(gating_output=logits))
            assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_grpcurl_by_reflection(server):
    def grpcurl(*arguments):
        return subprocess.check_output([program("grpcurl"), "-plaintext", *arguments], text=True)

    assert "moeroute.v1.Routing" in grpcurl(server.tcp, "list").split()
    health = grpcurl(
        "-d", '{"service": "moeroute.v1.Routing"}', server.tcp, "grpc.health.v1.Health/Check"
    )
    assert json.loads(health) == {"status": "SERVING"}
    request = {"num_tokens": 1, "num_experts": 8, "topk": 1, "ep_size": 2}
    assert (
        json.loads(grpcurl("-d", json.dumps(request), server.tcp, "moeroute.v1.Routing/Balanced"))[
            "ids"
        ]["data"]
        == "AwAAAA=="
    )


def test_watchers_of_its_health_are_limited_and_hear_of_its_stop(start_server):
    serving, not_serving = b"\x08\x01", b"\x08\x02"
    running = start_server("--listen=127.0.0.1:0", "--devices=cpu")
    address = running.after("listening on ")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        watchers = [watch(b"", timeout=30) for _ in range(32)]
        assert {next(each) for each in watchers} == {serving}
        with pytest.raises(grpc.RpcError, match="at most 32 calls of health and reflection"):
            next(watch(b"", timeout=30))
        with pytest.raises(grpc.RpcError, match=r"UNIMPLEMENTED(?s:.*)/no.Such/Method"):
            channel.unary_unary("/no.Such/Method")(b"", timeout=30)

        for each in watchers:
            each.cancel()
        time.sleep(1)  # They give their places back.
        last = watch(b"", timeout=30)
        assert next(last) == serving
        running.process.terminate()
        assert next(last) == not_serving
        last.cancel()
    assert running.process.wait(5) == 0
