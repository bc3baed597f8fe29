"""Lets a test decide how much memory the machine appears to have, in every process it starts."""

import os
from pathlib import Path

MIB = 1 << 20
_VARIABLE = "TEST_MEMORY_FILE"
_SITECUSTOMIZE = f"""
import os, pathlib, psutil

def virtual_memory(real=psutil.virtual_memory):
    total, available = map(int, pathlib.Path(os.environ[{_VARIABLE!r}]).read_text().split())
    return real()._replace(total=total, available=available)

psutil.virtual_memory = virtual_memory
"""


class Machine:
    """A process sees this machine's memory if it has `environ` among its variables."""

    def __init__(self, folder: Path, total: int) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self._file, self.total = folder / "memory", total
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        self.environ = {"PYTHONPATH": os.pathsep.join(paths), _VARIABLE: str(self._file)}
        self.set_available(total)

    def set_available(self, num_bytes: int) -> None:
        draft = self._file.with_suffix(".new")
        draft.write_text(f"{self.total} {num_bytes}")
        draft.replace(self._file)
