"""Private copies of checkpoints, from which a worker can load a version whose files have changed.

A copy is a folder that is named for its source's files: their paths, sizes and times. The workers
of a machine therefore make only one. Once a worker has verified it, a link with the version's
digest points to it. Room is made by deleting the least recently used copies that no process holds.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from huggingface_hub.constants import HF_HUB_CACHE

from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.system import MIN_FREE_BYTES, describe_size

_SMALL_FILES = (".json", ".jinja", ".model", ".txt", ".tiktoken")
_PARTIAL = "partial"


class Copies:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._held: dict[str, int] = {}  # a locked descriptor for each purpose

    def find(self, digest: str) -> Path | None:
        link = self._folder / f"version-{digest}"
        return link.resolve() if self._max_bytes and link.exists() else None

    def wants(self, checkpoint: Checkpoint) -> bool:
        """A snapshot from the hub never changes, so it needs no copy."""
        is_snapshot = checkpoint.folder.absolute().is_relative_to(Path(HF_HUB_CACHE).absolute())
        return bool(self._max_bytes) and not is_snapshot

    def make(self, checkpoint: Checkpoint) -> Path:
        """The path to load the copy from. Raises OSError if there is no room for it."""
        files = _list_files(checkpoint)
        folder = self._folder / (name := _name_copy(files))
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock():
            if not folder.exists():
                partial = self._folder / _PARTIAL
                # A process that died while copying may have left this folder.
                shutil.rmtree(partial, ignore_errors=True)
                self._make_room(sum(file.stat().st_size for file in files))
                for file in files:
                    target = partial / file.relative_to(checkpoint.folder)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, target)
                if _name_copy(files) != name:
                    raise SetupError(f"The files of {checkpoint.name} are still being written.")
                partial.rename(folder)
            path = folder / checkpoint.gguf.path.name if checkpoint.gguf else folder
            self.hold("newest", path)
        return path

    def label(self, path: Path, digest: str) -> None:
        temporary = self._folder / f"link-{os.getpid()}-{id(self)}"
        temporary.unlink(missing_ok=True)
        temporary.symlink_to(path.relative_to(self._folder))
        temporary.replace(self._folder / f"version-{digest}")

    def hold(self, purpose: str, path: Path) -> None:
        """Keeps a copy from being deleted, until another is held for the same purpose."""
        descriptor = os.open(path if path.is_dir() else path.parent, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)
        with suppress(KeyError):
            os.close(self._held[purpose])
        self._held[purpose] = descriptor

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with (self._folder / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _make_room(self, num_bytes: int) -> None:
        """Deletes nothing unless that makes enough room."""
        sizes = {copy: _measure(copy) for copy in self._folder.glob("copy-*")}
        free = shutil.disk_usage(self._folder).free - MIN_FREE_BYTES
        lacking = num_bytes - min(free, self._max_bytes - sum(sizes.values()))
        doomed = []
        for copy in sorted(filter(_is_unused, sizes), key=lambda copy: copy.stat().st_mtime_ns):
            if lacking > 0:
                doomed.append(copy)
                lacking -= sizes[copy]
        if lacking > 0:
            raise OSError(
                f"it takes {describe_size(num_bytes)}, for which --checkpoint-cache-size or the "
                "disk has no room"
            )
        for copy in doomed:
            shutil.rmtree(copy.rename(self._folder / _PARTIAL))
        for link in self._folder.glob("version-*"):
            if not link.exists():
                link.unlink()


def _list_files(checkpoint: Checkpoint) -> list[Path]:
    if gguf := checkpoint.gguf:
        return sorted({gguf.path, *(tensor.path for tensor in gguf.tensors.values())})
    beside = [*checkpoint.folder.iterdir(), *checkpoint.folder.glob("*chat_templates/*")]
    small = (file for file in beside if file.suffix in _SMALL_FILES and file.is_file())
    return sorted({*checkpoint.weight_files(), *small})


def _name_copy(files: list[Path]) -> str:
    stats = [(str(file.absolute()), file.stat()) for file in files]
    identity = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    return f"copy-{xxhash.xxh3_128_hexdigest(ascii(identity).encode())}"


def _measure(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*"))


def _is_unused(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True
