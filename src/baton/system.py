"""What several packages need of the operating system."""

import contextlib
import ctypes
import os
import resource
import signal
import sys
from collections.abc import Iterator

MIN_FREE_BYTES = 1 << 30  # Baton's caches leave this much of their disk to others.

_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36


def raise_file_limit() -> None:
    """Raises the limit on open files to its maximum, since each connection takes a descriptor."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 20), hard_limit))


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, even if this one is frozen."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def name_process(name: str) -> None:
    """Set the name that `top` and `ps -e` show."""
    _prctl(_PR_SET_NAME, name.encode())


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """Within this block, a descendant whose parent exits becomes a child of this process."""
    if not _prctl(_PR_SET_CHILD_SUBREAPER, 1):
        raise OSError("This system does not let a process adopt its workers (prctl failed).")
    try:
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _prctl(option: int, value: int | bytes) -> bool:
    return sys.platform == "linux" and not ctypes.CDLL(None).prctl(option, value)


def create_memory_file(name: str) -> int:
    """The descriptor of an empty file in memory. Some builds of Python lack `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), "Cannot create a file in memory")
    return fd


def return_free_memory() -> None:
    """Have glibc give its free heap back to the system. Other C libraries lack the call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def absolute_path(path: str) -> str:
    """The path to give to another process, which may have another working directory."""
    return os.path.abspath(os.path.expanduser(path))


def describe_size(num_bytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20)):
        if num_bytes >= scale:
            return f"{num_bytes / scale:,.1f} {unit}"
    return f"{num_bytes / 1024:,.1f} KiB"


def describe_exit(status: int) -> str:
    """How a process ended, to follow its name in a sentence."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
