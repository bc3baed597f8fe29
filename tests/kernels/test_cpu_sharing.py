"""Kernels that lend each other their cores. They judge by shares, and never by a step's time."""

import ctypes
import inspect
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, median

import psutil
import pytest
import torch

from baton.host import SharedCores
from baton.kernels.cpu import CpuKernels

WEIGHT, ROWS = torch.randn(2048, 512), torch.randn(512, 512)
NEIGHBOUR = """
import sys, torch
from baton.host import SharedCores
from baton.kernels.cpu import CpuKernels

kernels = CpuKernels.sharing(SharedCores(2, 2, 1, int(sys.argv[1])))
matrix, rows = kernels.pack(torch.ones(2048, 512)), torch.ones(4096, 512)
print(flush=True)
while True:
    kernels.linear(rows, matrix)
"""


@pytest.fixture
def board():
    fd = os.memfd_create("board")
    yield fd
    os.close(fd)


def join(board, place, num_cores=2):
    kernels = CpuKernels.sharing(SharedCores(num_cores, 2, place, board))
    return kernels, kernels.pack(WEIGHT)


def run(kernels, matrix, weight=1):
    """The result of some work, and the share of the cores that it had."""
    began_at = time.monotonic()
    kernels.claim_cores(weight)
    while time.monotonic() - began_at < 0.2:
        result = kernels.linear(ROWS, matrix)
    return result, 1 - kernels.withheld_seconds() / (time.monotonic() - began_at)


@contextmanager
def claiming(board, weight):
    """Post a claim that never lapses, as the second worker, without taking any processor time."""
    os.pwrite(
        board, (2**62).to_bytes(8, sys.byteorder) + (256 * weight).to_bytes(4, sys.byteorder), 128
    )
    yield
    os.pwrite(board, bytes(8), 128)


SHARES = pytest.mark.parametrize(
    ("num_cores", "theirs", "ours"), [(2, 1, 1), (2, 1, 2), (2, 2, 0.25), (1, 1, 1), (5, 2, 1)]
)


class Board(ctypes.Structure):
    _fields_ = (("claims", ctypes.c_void_p), ("num_workers", ctypes.c_int), ("own", ctypes.c_int))


class Grant(ctypes.Structure):
    _fields_ = (("num_cores", ctypes.c_int), ("wait_ns", ctypes.c_int64))


@pytest.fixture(scope="module")
def claim(tmp_path_factory):
    """The C function that divides the cores. Called directly, it takes the test's own clock."""
    source = Path(inspect.getfile(CpuKernels)).with_name("csrc") / "board.c"
    library = tmp_path_factory.mktemp("board") / "board.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    claim = ctypes.CDLL(library).board_claim
    claim.argtypes = (ctypes.POINTER(Board), ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    claim.restype = Grant
    return claim


@SHARES
def test_workers_divide_all_cores_by_their_weights(claim, num_cores, theirs, ours):
    memory = ctypes.create_string_buffer(256)
    boards = [Board(ctypes.addressof(memory), 2, own) for own in range(2)]
    workers = list(zip([int(256 * ours), 256 * theirs], boards, strict=True))
    _, *grants = (
        [claim(board, num_cores, weight, now_ns).num_cores for weight, board in workers]
        for now_ns in range(1, 160_000_000, 10_000)
    )
    assert {sum(pair) for pair in grants} == {num_cores}
    share = fmean(first for first, _ in grants) / num_cores
    assert share == pytest.approx(ours / (ours + theirs), abs=0.002)


@SHARES
def test_a_worker_has_all_cores_alone_and_fewer_in_company_with_the_same_bits(
    board, num_cores, theirs, ours
):
    alone = CpuKernels(1)
    expected = alone.linear(ROWS, alone.pack(WEIGHT))
    kernels, matrix = join(board, 0, num_cores)
    assert run(kernels, matrix)[1] == 1
    with claiming(board, theirs):
        results, shares = zip(*(run(kernels, matrix, ours) for _ in range(5)), strict=True)
    # How much less depends on when a busy machine lets this process run.
    assert 0 < median(shares) < 1
    assert int.from_bytes(os.pread(board, 4, 8), sys.byteorder) == 256 * ours
    assert torch.equal(results[-1], expected)
    run(kernels, matrix)
    assert run(kernels, matrix)[1] == 1


@pytest.mark.parametrize("signum", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "dead"])
def test_a_worker_that_is_lost_in_mid_step_keeps_no_core(board, signum):
    kernels, matrix = join(board, 0)
    command = [sys.executable, "-c", NEIGHBOUR, str(board)]
    with subprocess.Popen(command, pass_fds=[board], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            while run(kernels, matrix)[1] > 0.9:
                assert other.poll() is None
            other.send_signal(signum)
            while psutil.Process(other.pid).status() not in ("stopped", "zombie"):
                time.sleep(0.01)
            run(kernels, matrix)
            assert run(kernels, matrix)[1] == 1
        finally:
            other.kill()


def test_cores_change_hands_in_mid_job_without_losing_an_item(board):
    alone = CpuKernels(1)
    expected, outcomes = alone.linear(ROWS, alone.pack(WEIGHT)), []

    def work(place, weight):
        kernels, matrix = join(board, place, num_cores=3)
        kernels.claim_cores(weight)
        for _ in range(50):
            result = kernels.linear(ROWS, matrix)
            outcomes.append(torch.equal(result, expected))
            result.zero_()

    threads = [threading.Thread(target=work, args=pair) for pair in [(0, 0.3), (1, 2)]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [True] * 100


def test_a_bad_place_or_weight_is_refused(board):
    with pytest.raises(ValueError, match="no worker 10 among 10"):
        join(board, 10)  # Two workers have eight spare places.
    with pytest.raises(ValueError, match="weight must be"):
        join(board, 0)[0].claim_cores(0)
    with pytest.raises(OSError, match="Bad file descriptor"):
        join(-1, 0)
