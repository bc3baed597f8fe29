"""Runs the `baton` command as a user does."""

import asyncio
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from baton.system import die_with_parent
from tests.client import Client, eventually

BATON = [sys.executable, "-m", "baton"]


def run(*arguments, **options):
    command = [*BATON, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Command:
    """A server on a free port of loopback. On leaving, it and its children are killed."""

    def __init__(self, *arguments, port=0):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            command = [*BATON, *map(str, arguments), "--port", str(port)]
            self.process = self._start(command, log.fileno())

    def _start(self, command, log):
        # It must not outlive a test or a benchmark that is itself killed.
        return psutil.Popen(
            command, stdout=log, stderr=log, start_new_session=True, preexec_fn=die_with_parent
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *exception):
        if kind:
            print(self.output[-8000:])
        with suppress(psutil.NoSuchProcess):
            for process in [*self.process.children(), self.process]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        self.process.wait()
        self.last_output = self.output
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text()

    async def says(self, pattern):
        async def search():
            has_ended = self.process.poll() is not None
            found = re.search(pattern, self.output)
            assert found or not has_ended, self.output
            return found

        return await eventually(search, within_s=180)

    async def url(self):
        return (await self.says(r"is (?:serving .*|up) at (http://[\d.:]+)(?:/v1|\.\n)"))[1]

    async def exit_status(self):
        return await asyncio.to_thread(self.process.wait, 60)


@asynccontextmanager
async def serve(model, *flags, start=Command):
    with start("serve", model, *flags) as command:
        async with Client(await command.url()) as client:
            yield command, client
