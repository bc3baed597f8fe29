"""Forks Baton's processes from one that has done their imports, which take seconds each time.

A forked process is an ordinary child of the test's, with its own session, signals and exit status.
But even a gateway then has torch loaded, and libraries do not see the variables that a test sets.
So a test of start-up, imports or memory starts a new interpreter, as a user does.
"""

import atexit
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace

import psutil

from baton.launch import child, fork_server
from baton.launch.light_imports import import_libraries_lightly
from baton.settings import Settings
from baton.system import adopting_orphans, die_with_parent

_PRELOADED = (
    "baton.bench.command",
    "baton.cli",
    "baton.launch.serve",
    "baton.launch.standalone",
    "baton.plan.command",
    "baton.runner.ranks.follower",
    "baton.server.gateway",
    *child._PRELOADED,
)
_MAX_REQUEST_BYTES = 1 << 20
_lock = threading.Lock()


class Process(psutil.Process):
    """A child, with the methods of `psutil.Popen`."""

    def __init__(self, pid, stdin=None):
        super().__init__(pid)
        self.stdin, self.returncode = stdin, None
        self._reaping = threading.Lock()

    def poll(self):
        with self._reaping:
            if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout=None):
        began_at = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began_at > timeout:
                raise psutil.TimeoutExpired(timeout, self.pid)
            time.sleep(0.01)
        return self.returncode

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            super().kill()


def popen(command, *, stdin=0, stdout=1, stderr=2, start_new_session):
    """Like `subprocess.Popen`, for `python -m` with a module of Baton's."""
    assert start_new_session
    with _lock, _opening(stdin) as (reading, pipe):
        channel = start_template()
        with adopting_orphans():
            _send(channel, command, [reading, stdout, stderr])
            pid = int(channel.recv(32))
    return Process(pid, pipe)


@contextmanager
def _opening(stdin):
    """The descriptor to send to a new process, and our end of it if it is a pipe."""
    reading, writing = os.pipe() if stdin == subprocess.PIPE else (os.dup(stdin), None)
    yield reading, writing and os.fdopen(writing, "wb")
    os.close(reading)


@cache
def start_template():
    """A channel to the process that the others are forked from. That ends when this closes."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}  # as in a server
    with theirs:
        template = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=theirs.fileno(),
            env=quiet | dict(os.environ),
            start_new_session=True,
        )
    atexit.register(lambda: (template.kill(), template.wait(), ours.close()))
    assert ours.recv(32) == b"ready"
    return ours


def _send(channel, command, fds):
    socket.send_fds(channel, [json.dumps([command, dict(os.environ), os.getcwd()]).encode()], fds)


def _receive(channel):
    request, fds, _, _ = socket.recv_fds(channel, _MAX_REQUEST_BYTES, 3)
    if not request:
        os._exit(0)
    return *json.loads(request), fds


def _serve_forks():
    tests_pid, channel = os.getppid(), socket.socket(fileno=os.dup(0))
    gc.disable()
    assert "torch" not in sys.modules, "transformers would see torch, which a server hides from it"
    import_libraries_lightly()
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()
    gc.enable()
    channel.send(b"ready")
    while True:
        *request, fds = _receive(channel)
        if (pid := child._fork_orphan(tests_pid)) == 0:
            channel.close()
            _become(*request, fds)
        for fd in fds:
            os.close(fd)
        channel.send(str(pid).encode())


def _become(command, environ, folder, fds):
    """Does what the interpreter would with this command, and exits."""
    os.setsid()
    for target, fd in enumerate(fds):
        os.dup2(fd, target)
        os.close(fd)
    os.environ.clear()
    os.environ.update(environ)
    os.chdir(folder)
    sys.orig_argv, sys.argv = command, command[command.index("-m") + 1 :]
    for path in environ.get("PYTHONPATH", "").split(os.pathsep):
        if os.path.exists(file := os.path.join(path, "sitecustomize.py")):
            runpy.run_path(file)
    if sys.argv[1:2] in (["serve"], ["run-batch"]):
        _fork_ahead(fork_server)
    if sys.argv[0] == child.__name__:
        child._run_worker = partial(_run_worker, child._run_worker)
        child.main()
    else:
        runpy.run_module(sys.argv[0], run_name="__main__")
    sys.exit(0)


def _run_worker(run, args, tokenizer, *fds):
    if Settings(**args.settings).num_ranks > 1:
        _fork_ahead(import_module("baton.launch.local_ranks"), fds)
    run(args, tokenizer, *fds)


def _fork_ahead(module, inherited=()):
    """Forks the first process that `module` will start, while there is still only one thread."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if (pid := os.fork()) == 0:
        die_with_parent()
        ours.close()
        for fd in inherited:
            os.close(fd)
        with theirs:
            request = _receive(theirs)
        _become(*request)
    theirs.close()

    def hand_over(command, *, stdin, start_new_session):
        module.subprocess = subprocess
        with ours, _opening(stdin) as (reading, pipe):
            _send(ours, command, [reading, 1, 2])
        return Process(pid, pipe)

    module.subprocess = SimpleNamespace(Popen=hand_over, PIPE=subprocess.PIPE)


if __name__ == "__main__":
    _serve_forks()
