"""A rank after the first. It holds no request, and makes no decision."""

from multiprocessing.connection import Connection

import torch

from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.weights import Weights
from baton.runner.gpu_memory import explain_out_of_memory
from baton.runner.load import find_device, load_shard
from baton.runner.preflight import shard_of
from baton.runner.ranks import messages
from baton.runner.ranks.collectives import TIMEOUT, Clock, Collectives, dist
from baton.runner.ranks.messages import (
    Allocate,
    Connect,
    CopyKV,
    Done,
    PutAdapter,
    RankArgs,
    RunBatch,
)
from baton.runner.stage import Stage
from baton.settings import Settings


class Follower:
    _stage: Stage

    def __init__(self, args: RankArgs, host: str, clock: Clock) -> None:
        settings = Settings(**args.settings)
        checkpoint = Checkpoint.find(settings.model, settings.revision)
        shard = shard_of(settings, args.rank)
        spec = read_config(checkpoint)
        weights = Weights(checkpoint.weight_files(), spec.names, lambda fraction: None)
        self._device = find_device(settings.device)
        with explain_out_of_memory(self._device):
            self._decoder = load_shard(settings, spec, weights, self._device, shard)
        self.digests = weights.digests
        self._leader, self._host, self._clock = args.host, host, clock

    @torch.no_grad()
    def run_steps(self, line: Connection) -> None:
        decoder, connect = self._decoder, messages.receive(line)
        assert isinstance(connect, Connect)
        store = dist.TCPStore(self._leader, connect.store_port, None, False, TIMEOUT)
        peers = Collectives(decoder.shard, store, self._host, self._device, self._clock)
        while True:
            run = messages.receive(line)
            assert isinstance(run, RunBatch)
            self._clock.start()
            self._stage.run_share(run.batch, run.variants, peers)
            self._clock.stop()

    def answer_calls(self, line: Connection, clock: Clock) -> None:
        while True:
            call, reply = messages.receive(line), Done()
            clock.start()
            match call:
                case Allocate():
                    with explain_out_of_memory(self._device):
                        self._stage = Stage(
                            self._decoder, call.limits, call.kv_dtype, call.num_blocks
                        )
                case PutAdapter():
                    self._stage.put_adapter(call.slot, call.files)
                case CopyKV() if call.kv is None:
                    reply = Done(bytes(self._stage.pool.read(call.blocks, call.start, call.end)))
                case CopyKV() if call.kv is not None:
                    self._stage.pool.write(call.blocks, call.start, call.end, memoryview(call.kv))
            clock.stop()
            messages.send(line, reply)
