"""The cores and memory that a process may use, on made-up machines and cgroup trees."""

import os
from types import SimpleNamespace

import psutil
import pytest

from baton import cgroups, host

GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712


class Process:
    def __init__(self, pid, command, held):
        self.pid, self.info, self._held = pid, {"cmdline": command.split()}, held

    def memory_info(self):
        return SimpleNamespace(rss=self._held + GIB, shared=GIB)

    def children(self, recursive):
        return []


class Linux:
    """It has 64 cores and 64 GiB, of which 60 are available."""

    def __init__(self, root):
        self.root = root
        self.memory = SimpleNamespace(total=64 * GIB, available=60 * GIB)
        self.processes = [Process(1, "python -m baton worker", 0)]

    def mount(self, *mounts):
        """Each is the cgroup that the mount begins at, its folder, and its v1 controllers."""
        lines = ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
        for top, folder, controllers in mounts:
            point = str(self.root / folder).replace(" ", r"\040")
            kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw"
            lines.append(f"30 22 0:26 {top} {point} rw,nosuid shared:4 - {kind}")
        self.write("proc/self", {"mountinfo": "\n".join(lines)})

    def join(self, lines, pid=1):
        for name in ["self", "1"] if pid == 1 else [pid]:
            self.write(f"proc/{name}", {"cgroup": lines})

    def write(self, folder, files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.root / folder / name).write_text(f"{text}\n")

    def start(self, command, held, cgroup=""):
        self.processes.append(Process(len(self.processes) + 1, command, held))
        self.join(cgroup, len(self.processes))
        self.memory.available -= held


@pytest.fixture
def linux(tmp_path, monkeypatch):
    linux = Linux(tmp_path)
    monkeypatch.setattr(cgroups, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: linux.memory)
    monkeypatch.setattr(psutil, "Process", lambda: linux.processes[0])
    monkeypatch.setattr(psutil, "process_iter", lambda names: linux.processes)
    return linux


def v2(limit, used=0, stat=""):
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def v1(limit, used=0, stat=""):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def measure():
    return host.total_memory() / GIB, host.available_memory() / GIB, host.count_cores()


def test_without_cgroups_the_machine_is_the_limit(linux):
    assert measure() == (64, 60, 64)


def test_every_ancestor_in_v2_limits_the_process(linux):
    linux.mount(("/", "my cgroups", None))
    linux.join("0::/pods/pod/app")
    linux.write("my cgroups/pods", v2(16 * GIB, 13 * GIB) | {"cpu.max": "250000 100000"})
    linux.write("my cgroups/pods/pod", v2(8 * GIB, GIB) | {"cpu.max": "800000 100000"})
    linux.write("my cgroups/pods/pod/app", v2("max", GIB) | {"cpu.max": "max 100000"})
    linux.write("my cgroups/pods/other", v2(GIB) | {"cpu.max": "100000 100000"})
    assert measure() == (8, 3, 3)


def test_v1_is_read_on_a_machine_that_mounts_both_versions(linux):
    linux.mount(("/", "unified", None), ("/", "memory", "memory"), ("/", "cpu", "cpu,cpuacct"))
    linux.join("4:memory:/jobs/a:b\n3:cpuset:/\n2:cpu,cpuacct:/batch/job\n0::/")
    linux.write("memory/jobs", v1(8 * GIB, 2 * GIB))
    linux.write("memory/jobs/a:b", v1(V1_UNLIMITED, GIB))
    linux.write("cpu/batch", {"cpu.cfs_quota_us": 100000, "cpu.cfs_period_us": 50000})
    linux.write("cpu/batch/job", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000})
    assert measure() == (8, 6, 2)


@pytest.mark.parametrize(
    ("top", "controllers", "line", "files"),
    [
        ("/", None, "0::/app", v2(4 * GIB, GIB)),
        ("/docker/abc", None, "0::/docker/abc/app", v2(4 * GIB, GIB)),
        ("/docker/abc", "memory", "4:memory:/docker/abc/app", v1(4 * GIB, GIB)),
        (
            "/docker/abc",
            "memory",
            "4:memory:/docker/abc",
            v1(V1_UNLIMITED, GIB, f"hierarchical_memory_limit {4 * GIB}"),
        ),
        ("/", None, "0::/", v2("max", GIB) | {"memory.high": 4 * GIB}),
    ],
    ids=["namespace", "v2 subtree", "v1 subtree", "hidden v1 ancestor", "throttled"],
)
def test_a_container_that_sees_only_its_subtree_finds_its_limit(
    linux, top, controllers, line, files
):
    linux.mount(("/elsewhere", "other", controllers), (top, "cgroup", controllers))
    linux.join(line)
    linux.write("other", v2(GIB) | v1(GIB))
    linux.write("cgroup", files)
    assert measure() == (4, 3, 64)


@pytest.mark.parametrize(("used", "available"), [(8, 5), (14, 0)])
@pytest.mark.parametrize("controllers", [None, "memory"])
def test_page_cache_is_available_and_shared_memory_is_not(linux, controllers, used, available):
    files, prefix = (v1, "total_") if controllers else (v2, "")
    stat = {"active_file": 2, "inactive_file": 3, "shmem": 1, "file": 6, "cache": 6}
    lines = "\n".join(f"{prefix}{name} {size * GIB}" for name, size in stat.items())
    linux.mount(("/", "cgroup", controllers))
    linux.join(f"0:{controllers or ''}:/")
    linux.write("cgroup", files(8 * GIB, used * GIB, lines))
    assert host.available_memory() == available * GIB


@pytest.mark.parametrize(
    "command",
    [
        "python /venv/bin/baton worker m",
        "python -m baton worker",
        "python -m baton.launch.rank d 1",
    ],
)
def test_a_share_is_the_same_before_and_after_a_sibling_has_loaded(linux, command):
    assert host.available_memory(1 / 2) == 30 * GIB
    linux.start(command, 25 * GIB)
    assert host.available_memory(1 / 2) == 30 * GIB


def test_what_other_programs_hold_is_not_shared_out(linux):
    linux.start("postgres worker", 20 * GIB)
    assert host.available_memory(1 / 2) == 20 * GIB


def test_a_share_never_exceeds_what_is_available(linux):
    linux.start("baton worker", 50 * GIB)
    assert host.available_memory(1 / 2) == host.available_memory() == 10 * GIB


def test_a_sibling_is_added_back_only_in_the_cgroups_that_it_is_in(linux):
    linux.mount(("/", "cgroup", None))
    linux.join("0::/ours")
    linux.write("cgroup/ours", v2(16 * GIB, 7 * GIB))
    linux.start("baton worker", 5 * GIB, "0::/ours/prefill")
    linux.start("baton worker", 9 * GIB, "0::/theirs")
    assert host.available_memory(1 / 2) == 7 * GIB
