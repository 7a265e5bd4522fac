"""Sums a vector over all ranks, with nothing but grpcio and stubs generated from Muster's .proto files.

docs/tasks/grpc.md shows how to generate them. Then:

    PYTHONPATH=stubs muster run -n 4 -- python client/grpc/allreduce.py
"""

import array
import atexit
import os
import threading
from collections.abc import Iterator
from typing import Any

import grpc
from muster.v1 import muster_pb2, muster_pb2_grpc, types_pb2

# gRPC refuses a message of more than 4 MiB.
MESSAGE_BYTES = 1 << 20


class Rank:
    """This process's place in the job that its environment describes."""

    def __init__(self) -> None:
        self.rank, self.size = int(os.environ["MUSTER_RANK"]), int(os.environ["MUSTER_SIZE"])
        # grpcio would send the socket's path as the authority, which is not a valid one.
        options = [("grpc.default_authority", "localhost")]
        self.other_threads = set(threading.enumerate())
        self.channel = grpc.insecure_channel(f"unix:{os.environ['MUSTER_SOCKET']}", options)
        atexit.register(self.disconnect)
        self.daemon = muster_pb2_grpc.MusterStub(self.channel)
        job, rendezvous = os.environ["MUSTER_JOB"], os.environ.get("MUSTER_RENDEZVOUS", "")
        request = muster_pb2.JoinRequest(job=job, rank=self.rank, size=self.size, rendezvous=rendezvous)
        # The rank is alive for as long as this stream is open.
        self.alive = self.daemon.Join(request)
        self.session = next(self.alive).session

    def transfer(self, data: bytes = b"", **operation: Any) -> bytes:
        """Runs any operation on this input, and gives its output."""

        def requests() -> Iterator[Any]:
            yield muster_pb2.TransferRequest(operation=muster_pb2.Operation(session=self.session, **operation))
            for start in range(0, len(data), MESSAGE_BYTES):
                yield muster_pb2.TransferRequest(data=data[start : start + MESSAGE_BYTES])

        return b"".join(reply.data for reply in self.daemon.Transfer(requests()))

    def leave(self) -> None:
        self.daemon.Leave(muster_pb2.LeaveRequest(session=self.session))

    def disconnect(self) -> None:
        """Ends grpcio's threads. An exiting Python freezes them wherever they are, perhaps holding a call's lock,
        and then waits for that lock for ever in the call's `__del__`.
        """
        self.channel.close()
        for thread in set(threading.enumerate()) - self.other_threads:
            thread.join(timeout=5)  # They end at once. The limit is for any thread that is not grpcio's.


def main() -> None:
    me = Rank()
    x = array.array("q", [1, me.rank])
    output = me.transfer(
        x.tobytes(),
        kind=types_pb2.KIND_ALLREDUCE,
        dtype=types_pb2.DTYPE_I64,
        reduction=types_pb2.REDUCTION_SUM,
        count=len(x),
    )
    ranks, total = array.array("q", output)
    print(f"rank {me.rank}: there are {ranks} of us, and our numbers add up to {total}")
    me.leave()


if __name__ == "__main__":
    main()
