"""A folder of packed weights, whose files the workers of a machine map read-only and so share.

A file's name is a digest of everything that decides its content. It is written under a name of its
own and then renamed. It ends with a checksum of its name and content, which every start verifies,
so a half-written, damaged or misplaced file is never used. One process writes at a time, and first
deletes the least recently used files to make room. A deleted file stays valid for those who map it.
"""

import fcntl
import mmap
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from baton.system import MIN_FREE_BYTES, describe_size

VERSION = 1
PATIENCE_S = 30.0  # A writer whose file has not grown for this long counts as frozen.

_SUFFIX, _PARTIAL_SUFFIX = ".packed", ".partial"
_CHECKSUM_BYTES = 16
_HUGE_PAGE = 2 << 20
_POLL_S = 0.02

Write = Callable[[memoryview], None]


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton", "weights")


def find_folder(given: str | None) -> Path:
    try:
        return Path(given or default_folder()).expanduser()
    except RuntimeError as error:
        raise OSError("this user has no home folder") from error


class WeightCache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes

    def open(self, key: str, num_bytes: int, produce: Callable[[Write], None]) -> memoryview:
        """The content for `key`. If it is missing, `produce` writes it, in about `num_bytes`.

        Raises OSError if the content is missing and cannot be written.
        """
        path = self._folder / f"v{VERSION}-{xxhash.xxh3_128_hexdigest(key.encode())}{_SUFFIX}"
        if (content := _map(path)) is not None:
            return content
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock():
            if (content := _map(path)) is None:  # Another worker may have written it meanwhile.
                path.unlink(missing_ok=True)
                self._make_room(num_bytes)
                self._write(path, produce)
                content = _map(path)
        if content is None:
            raise OSError(f"{path} does not read back as it was written")
        return content

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """The lock ends with its process, so only a frozen writer needs a timeout."""
        with (self._folder / "lock").open("ab") as lock:
            size, changed_at = -1, time.monotonic()
            while not _try_lock(lock):
                time.sleep(_POLL_S)
                with suppress(FileNotFoundError):
                    if size != (size := sum(path.stat().st_size for path in self._partials())):
                        changed_at = time.monotonic()
                if time.monotonic() - changed_at > PATIENCE_S:
                    raise OSError("another process has stopped while writing there")
            yield

    def _partials(self) -> list[Path]:
        return list(self._folder.glob(f"*{_PARTIAL_SUFFIX}"))

    def _make_room(self, num_bytes: int) -> None:
        need = f"they take {describe_size(num_bytes)}"
        if num_bytes > self._max_bytes:
            raise OSError(f"{need}, and --weight-cache-size is {describe_size(self._max_bytes)}")
        for path in self._partials():
            path.unlink()  # Its writer has died.
        files = [(path.stat(), path) for path in self._folder.glob(f"*{_SUFFIX}")]
        free = shutil.disk_usage(self._folder).free
        on_disk = free - MIN_FREE_BYTES + sum(status.st_size for status, _ in files)
        if num_bytes > on_disk:
            raise OSError(f"{need}, and its disk has only {describe_size(free)} free")
        total = num_bytes
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns, reverse=True):
            if (total := total + status.st_size) > min(self._max_bytes, on_disk):
                path.unlink()

    def _write(self, path: Path, produce: Callable[[Write], None]) -> None:
        checksum, pending = xxhash.xxh3_128(path.name.encode()), bytearray()
        partial = self._folder / f"{secrets.token_hex(8)}{_PARTIAL_SUFFIX}"

        def write(data: memoryview) -> None:
            # Whole, aligned pieces let the kernel cache the file in huge pages.
            checksum.update(data)
            for start in range(0, len(data), _HUGE_PAGE):
                pending.extend(data[start : start + _HUGE_PAGE])
                if len(pending) >= _HUGE_PAGE:
                    file.write(pending[:_HUGE_PAGE])
                    del pending[:_HUGE_PAGE]

        try:
            with partial.open("xb") as file:
                partial.chmod(0o400)
                produce(write)
                file.write(pending + checksum.digest())
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _map(path: Path) -> memoryview | None:
    """The file's content, or None if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (FileNotFoundError, ValueError):  # An empty file cannot be mapped.
        return None
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    content = memoryview(pages)[:-_CHECKSUM_BYTES]
    checksum = xxhash.xxh3_128(path.name.encode())
    checksum.update(content)
    if checksum.digest() != pages[-_CHECKSUM_BYTES:]:
        return None
    with suppress(OSError):  # The folder may be read-only.
        os.utime(path)
    return content
