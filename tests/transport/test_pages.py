"""Pages move between any two pools, and only for callers that hold the secret."""

import math
import queue
import socket
import threading
from contextlib import ExitStack
from itertools import product

import msgspec
import numpy as np
import psutil
import pytest
import torch
from msgspec.structs import replace

from baton.cache_spec import CacheGroup, CacheSpec, Plane, key_value_planes, latent_planes
from baton.core.protocol.events import CloseReader, ExpectReads, OpenReader, ReadKV
from baton.core.protocol.messages import Offer
from baton.core.protocol.step import Blocks
from baton.kernels.cpu import CpuKernels
from baton.kernels.reference import ReferenceKernels
from baton.runner.endpoints import open_endpoint
from baton.runner.pool import KVPool
from baton.settings import Settings
from baton.transport.frames import PAGES_MAGIC
from baton.transport.kv import tcp
from baton.transport.kv.doors import OwnDoor
from tests.steps import LIMITS

REFERENCE, CPU = ReferenceKernels(torch.device("cpu"), torch.float32), CpuKernels(1)
HEADS = key_value_planes(6, 8, "float16")
PLAIN = CacheSpec((CacheGroup(HEADS, None, (0, 2, 3)), CacheGroup(HEADS, 5, (1, 4, 5), 1)))
LATENT = CacheGroup(latent_planes(10, "bfloat16"), None, (1, 4, 5), 1)
MIXED = CacheSpec((CacheGroup(HEADS, None, (0, 2, 3)), LATENT))
STATE = Plane("shared", (5, 3), "float32", is_sharded=False), Plane("state", (6, 7, 9), "float32")
HYBRID = CacheSpec((CacheGroup(HEADS, None, (1, 4)), CacheGroup(STATE, None, (0, 2, 3, 5), None)))
URL, NUM_TOKENS, NUM_BLOCKS = "http://127.0.0.1:1", 40, 60


class Worker:
    """Each rank's pool and endpoint. Its blocks are in a random order."""

    def __init__(self, stack, spec, kernels=CPU, block_size=4, shards=1, stages=1, **settings):
        self.block_size, self.done, self.ranks = block_size, queue.Queue(), []
        blocks = tuple(np.random.default_rng(block_size).permutation(NUM_BLOCKS).tolist())
        self.tables = (blocks[:20], blocks[20:40])[: len(spec.windows)]
        self.state = blocks[40:][: spec.count_state_blocks(block_size)]
        limits = replace(LIMITS, block_size=block_size, state_blocks=len(self.state))
        settings = Settings(model="m", **{"cluster_secret": "secret"} | settings)
        for stage, shard in product(range(stages), range(shards)):
            own = spec.narrow(range(stage * 6 // stages, (stage + 1) * 6 // stages), shards)
            pool = KVPool(kernels, own, limits, NUM_BLOCKS)
            pool.memory.zero_()
            door = OwnDoor("127.0.0.1", "127.0.0.1")
            endpoint = open_endpoint(settings, pool, shard, door, self.done.put)
            stack.callback(endpoint.close)
            self.ranks.append((pool, shard, endpoint))

    def contents(self):
        """Each plane, and for each token the values that name its layer, position and head."""
        for pool, shard, _ in self.ranks:
            pairs = zip(pool.spec.paged, pool.caches, strict=True)
            for group, plane, tensor in (
                (g, p, c.planes[p.name]) for g, c in pairs for p in g.planes
            ):
                heads = torch.arange(plane.shape[0]) + shard * plane.shape[0] * plane.is_sharded
                layers, tokens = torch.tensor(group.layers), torch.arange(NUM_TOKENS)
                values = (41 * layers[:, None, None] + 7 * tokens[:, None] + 3 * heads) % 251
                values = 1 + (values + len(plane.name))[(..., *[None] * (len(plane.shape) - 1))]
                slots = (
                    torch.tensor(self.tables[group.table])[tokens // self.block_size],
                    tokens % self.block_size,
                )
                yield tensor, slots, values.to(tensor.dtype).expand(-1, -1, *plane.shape)

    def states(self):
        """Each rank's memory, and the bytes of a state whose values name their place in it."""
        for pool, shard, _ in self.ranks:
            parts = [torch.empty(0)]
            for layer in pool.spec.groups[-1].layers if pool.spec.state_bytes else ():
                shared, state = (torch.arange(math.prod(p.shape)) + 1000.0 * layer for p in STATE)
                parts += [
                    shared,
                    -state.view(-1, math.prod(pool.spec.groups[-1].planes[1].shape))[shard],
                ]
            yield pool.memory, torch.cat(parts).view(torch.uint8)

    def fill(self):
        for tensor, slots, values in self.contents():
            tensor[:, slots[0], slots[1]] = values
        for memory, data in self.states():
            for block, part in zip(self.state, data.split(memory.shape[1]), strict=False):
                memory[block, : len(part)] = part
        return self

    def holding(self, starts, end):
        size, pairs = self.block_size, zip(self.tables, starts, strict=True)
        tables = (table[start // size : -(-end // size) * (start < end)] for table, start in pairs)
        return Blocks(tuple(tables), self.state if end == NUM_TOKENS else ())

    def perform(self, effect):
        for _, _, endpoint in self.ranks:
            endpoint.perform(effect)

    def open(self, source):
        source.perform(ExpectReads())
        self.perform(OpenReader(URL, msgspec.msgpack.encode([e.pool for _, _, e in source.ranks])))
        return self

    def begin(self, source, start, end, blocks=None, starts=None):
        starts = starts or (start,) * len(self.tables)
        offered = Blocks((blocks,) * len(starts)) if blocks else source.holding(starts, end)
        offer = Offer(1, start, end, offered, 0)
        self.perform(ReadKV(1, URL, offer, starts, self.holding(starts, end)))

    def read(self, *arguments):
        self.begin(*arguments)
        return {self.done.get(timeout=30).problem for _ in self.ranks}


@pytest.fixture
def new():
    with ExitStack() as stack:
        yield lambda *arguments, **options: Worker(stack, *arguments, **options)


@pytest.mark.parametrize("kv_transport", ["tcp", "nixl"])
@pytest.mark.parametrize(
    ("spec", "theirs", "ours"),
    [
        (PLAIN, {}, {}),
        (PLAIN, {"block_size": 5}, {"block_size": 3}),
        (PLAIN, {"kernels": REFERENCE}, {}),
        (PLAIN, {}, {"kernels": REFERENCE, "shards": 2}),
        (PLAIN, {"shards": 2, "stages": 3}, {"shards": 2, "stages": 2}),
        (PLAIN, {"shards": 3}, {"shards": 2, "stages": 2, "block_size": 7}),
        (MIXED, {"kernels": REFERENCE, "shards": 2}, {"kernels": REFERENCE, "shards": 2}),
        (MIXED, {"block_size": 7}, {"shards": 3}),
        (MIXED, {"kernels": REFERENCE, "shards": 3}, {"kernels": REFERENCE, "stages": 2}),
    ],
)
def test_a_range_arrives_on_every_rank_and_touches_nothing_before_it(
    new, kv_transport, spec, theirs, ours
):
    source = new(spec, kv_transport=kv_transport, **theirs).fill()
    target = new(spec, kv_transport=kv_transport, **ours).open(source)
    for start, end in [(6, 12), (12, 32), (32, 39)]:
        assert target.read(source, start, end) == {None}
    for tensor, slots, values in target.contents():
        assert torch.equal(tensor[:, slots[0], slots[1]][:, 6:39], values[:, 6:39])
        own = tensor[:, slots[0].unique()]  # The other blocks belong to other tables.
        assert own.count_nonzero() in (values[:, 6:39].numel(), values[:, 6:].numel())
    for pool, _, _ in target.ranks:
        assert not pool.memory[sorted({*range(NUM_BLOCKS)} - {*sum(target.tables, ())})].any()


@pytest.mark.parametrize("kv_transport", ["tcp", "nixl"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"block_size": 5}, {"block_size": 3}),
        ({"shards": 3, "stages": 2}, {"shards": 2, "block_size": 7}),
        ({"shards": 2}, {"stages": 3}),
    ],
)
def test_recurrent_state_arrives_between_any_block_sizes_and_shardings(
    new, kv_transport, theirs, ours
):
    source = new(HYBRID, kv_transport=kv_transport, **theirs).fill()
    target = new(HYBRID, kv_transport=kv_transport, **ours).open(source)
    assert target.read(source, 0, NUM_TOKENS) == {None}
    for memory, expected in target.states():
        assert memory[list(target.state)].flatten()[: len(expected)].equal(expected)
    assert all(torch.equal(t[:, s[0], s[1]], values) for t, s, values in target.contents())


@pytest.mark.parametrize("block_size", [4, 5])
def test_a_windowed_table_gets_nothing_before_its_start(new, block_size):
    source = new(PLAIN, block_size=block_size).fill()
    target = new(PLAIN).open(source)
    for start, end in [(0, 20), (20, 40)]:
        assert target.read(source, start, end, None, (start, 32)) == {None}
    full, _, windowed, _ = (tensor[:, s[0], s[1]] != 0 for tensor, s, _ in target.contents())
    assert full.all() and windowed[:, 32:].all() and not windowed[:, :32].any()


def test_pages_survive_sends_and_receives_that_move_only_some_bytes(new, monkeypatch):
    monkeypatch.setattr(tcp, "_BATCH_BYTES", 2000)
    move_all = tcp._move_all
    monkeypatch.setattr(
        tcp, "_move_all", lambda move, views: move_all(lambda v: move([v[0][:500]]), views)
    )
    source = new(PLAIN).fill()
    target = new(PLAIN).open(source)
    assert target.read(source, 0, 40) == {None}
    assert all(torch.equal(t[:, s[0], s[1]], values) for t, s, values in target.contents())


def test_a_flipped_bit_fails_the_read_and_the_next_read_works(new):
    def flip(sock, views):
        num_bytes = receive(sock, views)
        views[0][0] ^= 1
        return num_bytes

    source, receive = new(PLAIN).fill(), tcp._receive_into
    target = new(PLAIN).open(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tcp, "_receive_into", flip)
        assert target.read(source, 0, 8) == {"a read of its KV failed (its checksum is wrong)"}
    assert target.read(source, 0, 8) == {None}


def test_a_reader_without_the_secret_gets_no_page(new):
    source = new(PLAIN).fill()
    target = new(PLAIN, cluster_secret="guess").open(source)
    (problem,) = target.read(source, 0, 8)
    assert "digest sent was rejected" in problem
    assert not any(tensor.any() for tensor, _, _ in target.contents())


def test_an_offer_of_a_block_beyond_the_pool_fails_its_read(new):
    source = new(PLAIN).fill()
    (problem,) = new(PLAIN).open(source).read(source, 0, 8, (3, 60))
    assert "has no block 60" in problem


def test_closing_a_reader_ends_its_reads_from_a_source_that_says_nothing(new, monkeypatch):
    asked, released = threading.Semaphore(0), threading.Event()

    def stall(*arguments):
        asked.release()
        released.wait()
        raise ConnectionError

    monkeypatch.setattr(tcp.TcpTransport, "_send_pages", stall)
    source = new(PLAIN)
    target = new(PLAIN).open(source)
    for start in range(0, 20, 4):
        target.begin(source, start, start + 4)
    assert asked.acquire(timeout=30) and asked.acquire(timeout=30)
    target.perform(CloseReader(URL))
    assert all(target.done.get(timeout=30).problem for _ in range(5))
    released.set()


def port_of(worker):
    return msgspec.msgpack.decode(worker.ranks[0][2].pool.access)["port"]


def test_a_caller_that_says_nothing_is_cut_off(new):
    source = new(PLAIN, peer_timeout=0.1)
    with socket.create_connection(("127.0.0.1", port_of(source)), timeout=30) as silent:
        assert silent.recv(1) == b""


def test_connections_are_reused_until_idle_and_all_closed_with_their_reader(new, monkeypatch):
    def ports():
        connections = psutil.Process().net_connections()
        return {c.laddr.port for c in connections if c.raddr and c.raddr.port == port_of(source)}

    source = new(PLAIN).fill()
    target = new(PLAIN).open(source)
    target.read(source, 0, 8)
    first = ports()
    target.read(source, 8, 16)
    assert len(first) == 1 and ports() == first
    monkeypatch.setattr(tcp, "_IDLE_S", 0)
    assert target.read(source, 16, 24) == {None}
    assert len(ports()) == 1 and ports() != first
    target.perform(CloseReader(URL))
    assert not ports()


def test_callers_that_stall_cannot_lock_a_reader_out(new, monkeypatch):
    monkeypatch.setattr(tcp, "_MAX_STRANGERS", 3)
    source = new(PLAIN, peer_timeout=300).fill()
    with ExitStack() as stack:
        stalled = []
        for _ in range(3):
            sock = socket.create_connection(("127.0.0.1", port_of(source)), timeout=30)
            stalled.append(stack.enter_context(sock))
            sock.sendall(PAGES_MAGIC)
            assert sock.recv(1)  # Its thread has begun the handshake.
        assert new(PLAIN).open(source).read(source, 0, 8) == {None}
        stalled[0].makefile("rb").read()  # It returns since the oldest caller was cut off.


def test_readers_are_admitted_again_after_a_thread_could_not_start(new):
    source = new(PLAIN).fill()
    target = new(PLAIN).open(source)

    def start(thread, start=threading.Thread.start):
        if thread.name == "pages":
            raise RuntimeError("can't start new thread")
        start(thread)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", start)
        assert None not in target.read(source, 0, 8)
    assert target.read(source, 0, 8) == {None}


@pytest.mark.parametrize("kv_transport", ["tcp", "nixl"])
def test_an_offer_with_too_few_blocks_fails_its_read_and_the_next_read_works(new, kv_transport):
    source = new(PLAIN, kv_transport=kv_transport).fill()
    target = new(PLAIN, kv_transport=kv_transport).open(source)
    (problem,) = target.read(source, 0, 12, (3, 4))
    assert "2 blocks" in problem
    assert target.read(source, 0, 12) == {None}


def test_a_pool_that_lacks_a_shard_or_is_not_described_is_never_read(new):
    source, target = new(PLAIN, shards=2).fill(), new(PLAIN)
    for description in (msgspec.msgpack.encode([source.ranks[0][2].pool]), b"\xc1"):
        target.perform(OpenReader(URL, description))
        assert target.read(source, 0, 8) == {"its KV pool cannot be read"}


def test_a_failed_nixl_read_lasts_until_nixl_lets_go_of_it(new, monkeypatch):
    source = new(PLAIN, kv_transport="nixl").fill()
    target = new(PLAIN, kv_transport="nixl").open(source)
    agent = target.ranks[0][2]._transport._agent
    release, refusals, is_active = agent.release_xfer_handle, threading.Semaphore(0), True

    def release_unless_active(handle):
        if is_active:
            refusals.release()
            raise RuntimeError("NIXL_ERR_REPOST_ACTIVE")
        release(handle)

    monkeypatch.setattr(agent, "transfer", lambda handle: "ERR")
    monkeypatch.setattr(agent, "check_xfer_state", lambda handle: "ERR")
    monkeypatch.setattr(agent, "release_xfer_handle", release_unless_active)
    target.begin(source, 0, 8)
    assert all(refusals.acquire(timeout=30) for _ in range(3))
    assert target.done.empty()
    is_active = False
    assert "NIXL says ERR" in target.done.get(timeout=30).problem
