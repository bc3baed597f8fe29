"""Ray asks cloud metadata addresses about its machine, so it runs where there is only loopback."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from baton.launch.ray.placement import share_cores
from tests.commands import BATON
from tests.tiny import write_checkpoint

# With a namespace for process ids too, all that Ray starts ends with the command.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def run_isolated(*command):
    with tempfile.TemporaryDirectory() as home:  # A socket's path must be short.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # By default, any other busy test would starve the workers.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
        }
        return subprocess.run(
            [*ISOLATED, "sh", "-c", 'ip link set lo up && "$@"', "sh", *map(str, command)],
            env=os.environ | private,
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=840,  # before pytest's own limit
        )


def test_streams_outlive_a_node_and_a_frozen_worker(tiny_model):
    result = run_isolated(sys.executable, "-m", "tests.processes.ray_cluster", tiny_model)
    ours = [
        line for line in result.stdout.splitlines() if not re.search(r"raylet|state-dump", line)
    ]
    assert result.returncode == 0, "\n".join(ours)
    assert "decode-0 moves to" in result.stdout


def test_a_group_restarts_takes_new_weights_and_returns_from_a_drain_as_a_unit(tmp_path):
    models = [write_checkpoint(tmp_path / str(seed), "mixtral", seed=seed) for seed in range(2)]
    result = run_isolated(sys.executable, "-m", "tests.processes.ray_group", *models)
    assert result.returncode == 0, result.stdout
    assert "Restarting decode-0, decode-1" in result.stdout


def test_a_particular_gpu_cannot_be_asked_of_ray(tiny_model):
    flags = ("--distributed-executor-backend", "ray", "--device", "cuda:1")
    result = run_isolated(*BATON, "serve", tiny_model, *flags)
    assert "use --device cuda, not cuda:1" in result.stdout.splitlines()[-1]


def test_without_a_cluster_the_flag_says_how_to_start_one(tiny_model):
    result = run_isolated(*BATON, "serve", tiny_model, "--distributed-executor-backend", "ray")
    assert result.returncode == 1
    assert "ray start --head" in result.stdout.splitlines()[-1]
    assert "Traceback" not in result.stdout


@pytest.mark.parametrize(
    ("cores", "num_ranks", "threads"), [([8], 2, 4), ([8, 8, 8], 3, 4), ([2, 16], 4, 1), ([], 2, 1)]
)
def test_by_default_all_ranks_still_fit_when_the_largest_node_is_lost(cores, num_ranks, threads):
    assert share_cores(cores, num_ranks) == threads
