"""Reads the limits that Linux control groups (v1 and v2) put on a process.

A container or a systemd unit has less than the machine's totals show. A limit may sit on the
process's own cgroup or on any of its ancestors, and each of them applies.
"""

import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROC = Path("/proc")


class MemoryLimit(NamedTuple):
    folder: Path
    limit_bytes: int
    used_bytes: int  # without the caches that the kernel reclaims on demand


def find_folders(controller: str, pid: int | None = None) -> list[Path]:
    """The folders of a process's cgroup and of its visible ancestors; by default, this one's."""
    paths: dict[str, PurePosixPath] = {}
    for line in _read(_PROC / str(pid or "self") / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(name))
    # The line for v2 names no controller. It covers those that no v1 hierarchy has.
    is_v1 = controller in paths
    path = paths.get(controller if is_v1 else "")
    if path is None or ".." in path.parts:
        return []
    chains = []
    for line in _read(_PROC / "self" / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        # `root` is the cgroup that the mount begins at. In a container it is often not the top.
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        kind, *_, options = filesystem.split(" ")
        has_controller = kind == "cgroup" and controller in options.split(",")
        if (has_controller if is_v1 else kind == "cgroup2") and path.is_relative_to(root):
            inner = path.relative_to(root)
            chains.append([Path(mount_point, level) for level in (inner, *inner.parents)])
    return max(chains, key=len, default=[])


def read_memory_limits() -> list[MemoryLimit]:
    limits = []
    for folder in find_folders("memory"):
        words = _read(folder / "memory.stat").split()
        stat = dict(zip(words[::2], words[1::2], strict=False))
        if v1_limit := _read(folder / "memory.limit_in_bytes"):
            # The hierarchical limit includes the ancestors that the mount does not show.
            values = [v1_limit, stat.get("hierarchical_memory_limit", "")]
            usage = _read(folder / "memory.usage_in_bytes")
            caches = ["total_active_file", "total_inactive_file"]
        else:
            # Above memory.high, the kernel throttles a process until it barely runs.
            values = [_read(folder / "memory.max"), _read(folder / "memory.high")]
            usage = _read(folder / "memory.current")
            caches = ["active_file", "inactive_file", "slab_reclaimable"]
        if numbers := [int(value) for value in values if value.isdecimal()]:
            used = int(usage or 0) - sum(int(stat.get(name, 0)) for name in caches)
            limits.append(MemoryLimit(folder, min(numbers), max(0, used)))
    return limits


def read_cpu_quotas() -> list[float]:
    """Each quota that applies to this process, in cores."""
    quotas = []
    for folder in find_folders("cpu"):
        quota, period = _read(folder / "cpu.max").split() or (
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        )
        if quota.isdecimal() and period.isdecimal():  # "max" and "-1" mean that there is none.
            quotas.append(int(quota) / int(period))
    return quotas


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _unescape(path: str) -> str:
    """The kernel writes the blanks and backslashes of a mount's paths in octal."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)
