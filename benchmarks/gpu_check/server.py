"""Runs `baton serve` on loopback, and calls it."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

_TIMEOUT_S = 300
_CLIENT = build_opener(ProxyHandler({}))  # No proxy leads to this machine's loopback.


@contextmanager
def serve(model: Path, flags: str) -> Iterator[str]:
    """Yields the URL of a healthy server."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags += f" --port {port} --log-level warning"
    command = [sys.executable, "-m", "baton", "serve", str(model), *flags.split()]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _TIMEOUT_S
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_healthy(url):
                assert server.poll() is None, "the server ended at start"
                assert time.monotonic() < deadline, "the server did not become healthy"
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def _is_healthy(url: str) -> bool:
    try:
        _CLIENT.open(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


def call(url: str, body: bytes | None = None) -> Any:
    request = Request(url, body, {"Content-Type": "application/json"})
    with _CLIENT.open(request, timeout=_TIMEOUT_S) as response:
        return json.load(response)
