"""What rank 0 and the other ranks say to each other, beside the tensors that they exchange."""

from multiprocessing.connection import Connection
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from baton.core.protocol.events import ReadDone, RestoreKV, StoreKV, Transfer
from baton.core.protocol.limits import Limits
from baton.kernels.steps import Batch
from baton.model.adapters import AdapterFiles
from baton.runner.rollback import Drafted
from baton.runner.stage import Pass
from baton.transport.kv.endpoint import RankPool

Purpose = Literal["steps", "calls", "transfers"]


class RankArgs(Struct, frozen=True):
    """All that a rank needs to start. It holds secrets, so it must not be on a command line."""

    worker: str
    rank: int
    settings: dict[str, Any]
    host: str  # where rank 0 listens
    port: int
    key: bytes
    member: int = 0  # the worker's rank in a group that shares experts


class _Message(Struct, frozen=True, tag=True):
    pass


# The first message on each of a rank's connections.


class Joining(_Message, frozen=True):
    rank: int
    purpose: Purpose


# On the connection for steps: from rank 0, in order.


class Connect(_Message, frozen=True):
    store_port: int


class Start(_Message, frozen=True):
    """All ranks have their pools, and now record their CUDA graphs together."""


class JoinExchange(_Message, frozen=True):
    store: str
    worker_host: str  # where the other members reach rank 0's machine


class EndStep(_Message, frozen=True):
    """No more batches follow in this step. Only the member of a group sends it."""


class RunBatch(_Message, frozen=True):
    arrays: dict[str, tuple[str, tuple[int, ...], bytearray]]  # by field: dtype, shape and bytes
    drafted: list[Drafted]
    is_draft: bool

    @classmethod
    def of(cls, work: Pass) -> "RunBatch":
        fields = vars(work.batch).items()
        arrays = {name: (a.dtype.str, a.shape, bytearray(a.tobytes())) for name, a in fields}
        return cls(arrays, work.drafted, work.is_draft)

    @property
    def work(self) -> Pass:
        arrays: dict[str, Any] = {
            name: np.frombuffer(data, dtype).reshape(shape)
            for name, (dtype, shape, data) in self.arrays.items()
        }
        return Pass(Batch(**arrays), self.drafted, self.is_draft)


# On the connection for steps: from a follower.


class RankHeartbeat(_Message, frozen=True):
    busy_s: float  # how long the rank has computed without being idle or waiting for another


class Loaded(_Message, frozen=True):
    digests: dict[str, str]  # of the tensors that it read


class Failed(_Message, frozen=True):
    problem: str


# On the connection for calls, which run while steps do. A follower answers each with `Done`.


class Allocate(_Message, frozen=True):
    limits: Limits
    kv_dtype: str
    num_blocks: int


class OpenPool(_Message, frozen=True):
    """Let other workers read the pool."""

    worker_host: str  # the address to which the worker's own port is bound


class PutAdapter(_Message, frozen=True):
    slot: int
    files: AdapterFiles


class Done(_Message, frozen=True):
    pool: RankPool | None = None


RankCall = Allocate | OpenPool | PutAdapter | StoreKV | RestoreKV
_Report = RankHeartbeat | Loaded | Failed
StepMessage = Connect | Start | JoinExchange | RunBatch | EndStep
RankMessage = Joining | StepMessage | _Report | RankCall | Done | Transfer | ReadDone
_DECODER = msgspec.msgpack.Decoder(RankMessage)


def send(connection: Connection, message: RankMessage) -> None:
    connection.send_bytes(msgspec.msgpack.encode(message))


def receive(connection: Connection) -> RankMessage:
    message: RankMessage = _DECODER.decode(connection.recv_bytes())
    return message
