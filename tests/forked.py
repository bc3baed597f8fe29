"""Like `tests.commands`, but without the seconds of imports. `tests.forks` says what differs."""

import subprocess
import tempfile
from functools import partial

from tests import commands, forks


class Command(commands.Command):
    def _start(self, command, log):
        return forks.popen(command, stdout=log, stderr=log, start_new_session=True)


serve = partial(commands.serve, start=Command)


def run(*arguments):
    command = [*commands.BATON, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        files = {"stdout": stdout.fileno(), "stderr": stderr.fileno()}
        process = forks.popen(command, **files, start_new_session=True)
        try:
            status = process.wait(120)
        finally:
            process.kill()
        stdout.seek(0), stderr.seek(0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())
