"""Routes through shared memory with nothing but gRPC's generated stubs.

python -m grpc_tools.protoc -I proto --python_out=. --grpc_python_out=. routing.proto
PYTHONPATH=. python examples/stock_client.py SOCKET
"""

import ctypes
import fcntl
import mmap
import os
import socket
import sys

import grpc
import numpy as np
import routing_pb2 as pb
import routing_pb2_grpc

MFD_ALLOW_SEALING, F_ADD_SEALS, F_SEAL_SHRINK = 2, 1033, 2  # Not every Python has these.
TOKENS, EXPERTS, TOPK = 2, 4, 2
IDS_AT = TOKENS * EXPERTS * 4  # After the logits.
SIZE = IDS_AT + TOKENS * TOPK * 4


def main(path: str) -> None:
    # The server frees all that a session has when this socket closes.
    session = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    session.connect(f"{path}.session")
    token = session.recv(4096).decode()
    if token.startswith("!"):
        sys.exit(f"the session was refused: {token[1:]}")

    memory = ctypes.CDLL(None).memfd_create(b"routes", MFD_ALLOW_SEALING)
    os.posix_fallocate(memory, 0, SIZE)
    fcntl.fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK)
    socket.send_fds(session, [b"."], [memory])
    descriptor = int(session.recv(32))

    stub = routing_pb2_grpc.RoutingStub(grpc.insecure_channel(f"unix:{path}"))
    buffer = stub.RegisterBuffer(
        pb.RegisterBufferRequest(session_token=token, descriptor_id=descriptor, size_bytes=SIZE)
    ).buffer_id

    shared = mmap.mmap(memory, SIZE)
    np.frombuffer(shared, np.float32, TOKENS * EXPERTS)[:] = [1, 4, 2, 3, 9, 0, 8, 7]
    logits = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=[TOKENS, EXPERTS], buffer_id=buffer)
    ids = pb.Tensor(
        dtype=pb.DTYPE_INT32, shape=[TOKENS, TOPK], buffer_id=buffer, offset_bytes=IDS_AT
    )
    # The weights are not named in `out`, so they come back inline.
    stub.TopkSoftmax(
        pb.TopkSoftmaxRequest(
            call=pb.Call(session_token=token),
            gating_output=logits,
            topk=TOPK,
            out=pb.TopkSoftmaxResponse(ids=ids),
        )
    )
    print(np.frombuffer(shared, np.int32, offset=IDS_AT).reshape(TOKENS, TOPK).tolist())


if __name__ == "__main__":
    main(sys.argv[1])
