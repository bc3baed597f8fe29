"""A rank after the first. It runs its shard of each batch, and decides nothing."""

import threading
from ipaddress import ip_address
from multiprocessing.connection import Connection
from typing import assert_never

import torch

from baton.core.protocol.events import ReadDone, RestoreKV, StoreKV, Transfer
from baton.model.checkpoint import Checkpoint
from baton.model.weights import Weights
from baton.runner.endpoints import open_endpoint
from baton.runner.gpu_memory import explain_out_of_memory, free_unused
from baton.runner.load import find_device, load_shard
from baton.runner.preflight import check_model, shard_of
from baton.runner.ranks import messages
from baton.runner.ranks.blame import BusyClock
from baton.runner.ranks.collectives import TIMEOUT, Collectives, dist
from baton.runner.ranks.exchange import ExpertExchange
from baton.runner.ranks.messages import (
    Allocate,
    Connect,
    Done,
    EndStep,
    JoinExchange,
    OpenPool,
    PutAdapter,
    RankArgs,
    RankCall,
    RankMessage,
    RunBatch,
    Start,
)
from baton.runner.stage import Stage
from baton.settings import Settings
from baton.system import return_free_memory
from baton.transport.kv.doors import OwnDoor
from baton.transport.kv.endpoint import Endpoint


class Follower:
    _endpoint: Endpoint

    def __init__(self, args: RankArgs, host: str, clock: BusyClock, transfers: Connection) -> None:
        self._settings = settings = Settings(**args.settings)
        checkpoint = Checkpoint.find(settings.model, settings.revision)
        shard = shard_of(settings, args.rank, args.member)
        spec = check_model(settings, checkpoint)
        weights = Weights(checkpoint, spec, settings.quantization)
        self._device = find_device(settings.device)
        with explain_out_of_memory(self._device):
            self._decoder = load_shard(settings, spec, weights, self._device, shard)
        return_free_memory()
        self.digests = weights.digests
        self._leader, self._host, self._clock = args.host, host, clock
        self._transfers, self._reporting = transfers, threading.Lock()
        self._allocated: Stage | None = None

    @property
    def _stage(self) -> Stage:
        assert self._allocated, "Rank 0 sends Allocate first."
        return self._allocated

    @torch.no_grad()
    def run_steps(self, connection: Connection) -> None:
        decoder, connect = self._decoder, messages.receive(connection)
        assert isinstance(connect, Connect)
        store = dist.TCPStore(self._leader, connect.store_port, None, False, TIMEOUT)
        peers = Collectives(decoder.shard, store, self._host, decoder.kernels, self._clock)
        while True:
            message = messages.receive(connection)
            with self._clock.running():
                self._take_part(message, peers)

    def _take_part(self, message: RankMessage, peers: Collectives) -> None:
        if isinstance(message, RunBatch):
            run = self._stage.run_drafter if message.is_draft else self._stage.run
            run(message.work)
        elif isinstance(message, Start):
            with explain_out_of_memory(self._device):
                self._stage.start(peers)
        elif isinstance(message, JoinExchange):
            # A follower that has reached rank 0 over loopback is on its machine.
            host = message.worker_host if ip_address(self._host).is_loopback else self._host
            self._stage.exchange = ExpertExchange(self._decoder, message.store, host, self._clock)
        else:
            assert isinstance(message, EndStep) and self._stage.exchange
            self._stage.exchange.end_step()

    def answer_calls(self, connection: Connection, clock: BusyClock) -> None:
        while True:
            call = messages.receive(connection)
            assert isinstance(call, RankCall)
            with clock.running():
                reply = self._answer(call)
            messages.send(connection, reply)

    def run_transfers(self) -> None:
        while True:
            effect = messages.receive(self._transfers)
            assert isinstance(effect, Transfer)
            self._endpoint.perform(effect)

    def _report(self, done: ReadDone) -> None:
        with self._reporting:
            messages.send(self._transfers, done)

    def _answer(self, call: RankCall) -> Done:
        match call:
            case Allocate():
                if self._allocated:  # An earlier stage only measured memory.
                    self._allocated = None
                    free_unused(self._device)
                spec = self._decoder.shard.cache(self._decoder.spec, call.kv_dtype)
                with explain_out_of_memory(self._device):
                    self._allocated = Stage(self._decoder, spec, call.limits, call.num_blocks)
            case OpenPool():
                door = OwnDoor(call.worker_host, self._host)
                pool, index = self._stage.pool, self._decoder.shard.tensor_index
                self._endpoint = open_endpoint(self._settings, pool, index, door, self._report)
                return Done(pool=self._endpoint.pool)
            case PutAdapter():
                self._stage.put_adapter(call.slot, call.files)
            case StoreKV() | RestoreKV():
                self._stage.pool.copy(call)
            case _:
                assert_never(call)
        return Done()
