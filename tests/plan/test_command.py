"""`baton plan` as its users meet it."""

import asyncio
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from baton.errors import SetupError
from baton.plan.measure import measure
from baton.plan.profile import read_profile, write_profile
from tests import forked
from tests.client import eventually
from tests.commands import BATON, run
from tests.server.test_expert_parallel import formed
from tests.tiny import write_checkpoint

LOAD = ("--request-rate", 2, "--num-prompts", 20, "--goodput", "ttft:2000", "tpot:50")
VERSION_1 = Path(__file__).with_name("profile-v1.json")


async def test_it_measures_a_server_saves_the_profile_and_plans_alike_from_that(servers, tmp_path):
    gateway = await servers.cluster(
        prefill={"max_num_batched_tokens": 64},
        max_num_seqs=8,
        api_key="key",
        check_invariants=False,
    )
    file, plot, flags = (
        tmp_path / "profile.json",
        tmp_path / "plan.png",
        ("--num-workers", 3, *LOAD),
    )
    measured = await asyncio.to_thread(
        run, "plan", gateway.url, "--api-key", "key", "--save-profile", file, *flags
    )
    assert measured.returncode == 0, measured.stderr
    assert re.findall(r"^(\d \+ \d)", measured.stdout, re.MULTILINE) == ["0 + 3", "1 + 2", "2 + 1"]
    assert re.search(r"flags: --num-prefill \d --num-decode \d\n", measured.stdout)
    await gateway.idle()

    profile = read_profile(file)
    assert (profile.model, profile.kv_bytes_per_token) == ("tiny", 2 * 2 * 2 * 16 * 2)
    assert profile.prefill.max_num_batched_tokens == 64 and profile.decode.max_num_seqs == 8
    saved = await asyncio.to_thread(run, "plan", "--profile", file, *flags, "--plot", plot)
    assert saved.stdout == f"{measured.stdout.partition(chr(10))[2]}Drew {plot}.\n"
    assert plot.read_bytes().startswith(b"\x89PNG")


async def test_a_lone_worker_with_a_tiny_context_can_be_measured(servers):
    worker = await servers.worker("decode", max_model_len=8, max_num_seqs=1)
    profile = await measure(f"{worker.url}/v1", None)
    assert profile.prefill == profile.decode and profile.decode.max_model_len == 8


async def test_what_a_plan_does_not_model_is_refused(servers):
    worker = await servers.worker("decode", speculative_tokens=2)
    with pytest.raises(SetupError, match="speculative decoding"):
        await measure(f"{worker.url}/v1", None)


async def test_a_paused_server_is_refused_at_once(servers):
    worker = await servers.worker("decode")
    await worker.post("/pause_generation")
    with pytest.raises(SetupError, match="decode-0 is paused"):
        await measure(f"{worker.url}/v1", None)


def test_the_output_says_when_the_network_or_an_overload_decides():
    load = ("--request-rate", 50, "--num-prompts", 100, "--random-output-len", 4, *LOAD[4:])
    result = run("plan", "--profile", VERSION_1, "--num-workers", 1, *load, "--kv-bandwidth", "1kB")
    assert "Check --kv-bandwidth" in result.stdout and "even that falls behind" in result.stdout


@pytest.mark.parametrize(
    ("victim", "signum", "status"),
    [("group", signal.SIGINT, 130), ("parent", signal.SIGTERM, -15), ("child", signal.SIGKILL, 1)],
)
async def test_a_signal_ends_a_plan_and_its_processes_without_a_traceback(victim, signum, status):
    flags = ("--profile", VERSION_1, "--num-workers", 64, "--exhaustive", "--jobs", 2, *LOAD)
    command = [*BATON, "plan", *map(str, flags), "--num-prompts", "20000"]
    process = psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)

    async def are_at_work():
        found = [child for child in process.children() if child.cpu_times().user > 0.1]
        return len(found) == 2 and found

    try:
        children = await eventually(are_at_work)
        os.kill(
            {"group": -process.pid, "parent": process.pid, "child": children[0].pid}[victim], signum
        )
        _, errors = process.communicate(timeout=60)  # The children hold the pipe too.
    finally:
        if process.poll() is None:
            process.kill()
    assert process.returncode == status
    assert errors.startswith("baton: A simulating process died") if status == 1 else not errors


def test_a_trace_is_planned_although_some_of_it_can_never_fit(tmp_path):
    rows = [f"2024-01-01 00:00:0{i};{length};5" for i, length in enumerate([50, 5000, 70, 9])]
    (trace := tmp_path / "trace.csv").write_text(
        "\r\n".join(["Timestamp;Context-Tokens;generated_tokens", "", *rows]), "utf-8-sig"
    )
    result = run(
        "plan", "--profile", VERSION_1, "--num-workers", 2, "--dataset-path", trace, *LOAD[4:]
    )
    assert "1 of the 4 requests exceed a worker's 4,096 tokens" in result.stdout
    assert "75.0% of the requests meet" in result.stdout


def test_the_advice_has_changed_settings_as_serve_takes_them():
    changes = ("--set", "Max-Num-Seqs=8", "--set", "prefill.block_size=32")
    result = run("plan", "--profile", VERSION_1, "--num-workers", 1, *LOAD, *changes)
    flags = "--num-prefill 0 --num-decode 1 --max-num-seqs 8 --set prefill.block_size=32"
    assert "Recommended: no split." in result.stdout and result.stdout.endswith(f"{flags}\n")


def test_without_a_count_it_finds_the_fewest_workers_and_says_how_sure_it_is(tmp_path):
    file, plot = tmp_path / "plan.json", tmp_path / "plan.svg"
    load = ("--request-rate", 9, "--num-prompts", 60, "--random-output-len", 8)
    goal = ("--goodput", "ttft:600", "--attainment", "85%")
    result = run(
        "plan", "--profile", VERSION_1, *load, *goal, "--result-filename", file, "--plot", plot
    )
    saved = json.loads(file.read_text())
    best, count = saved["recommended"], saved["recommended"]["split"]["num_workers"]
    assert (saved["format"], saved["version"], saved["attainment"]) == ("baton-plan", 1, 0.85)
    assert (
        best["attainment"] >= 0.85 and best["intervals"]["attainment"]["low"] < best["attainment"]
    )
    fewer = [
        r for own in saved["counts"] for r in own["results"] if r["split"]["num_workers"] < count
    ]
    assert fewer and all(r["attainment"] < 0.85 for r in fewer)
    assert saved["rivals"] and len(saved["scenarios"]) == 5 and saved["cost_reserve"]["split"]
    for words in (f"Recommended: {count} workers", "±", "off by 27%", "One worker fewer"):
        assert words in result.stdout
    assert "<svg" in plot.read_text()


def test_a_load_that_no_count_can_serve_is_saved_with_its_cause(tmp_path):
    file = tmp_path / "plan.json"
    result = run("plan", "--profile", VERSION_1, *LOAD, "itl:5", "--result-filename", file)
    saved = json.loads(file.read_text())
    assert result.returncode == 1 and saved["recommended"] is None
    assert "itl is 10.0 ms at the median" in saved["problem"] and saved["problem"] in result.stderr


def test_a_profile_of_version_1_opens_whole(profile, tmp_path):
    assert read_profile(VERSION_1) == profile
    resaved = tmp_path / "resaved.json"
    resaved.write_text(VERSION_1.read_text(), encoding="utf-16", newline="\r\n")
    assert read_profile(resaved) == profile


def test_a_profile_of_version_2_opens_whole(profile, tmp_path):
    saved = json.loads(VERSION_1.read_text()) | {"version": 2, "workers_sharing_cores": 2}
    (file := tmp_path / "profile.json").write_text(json.dumps(saved))
    assert read_profile(file) == replace(profile, version=2, workers_sharing_cores=2)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"version": 1', '"version": 4', "has version 4 .* Upgrade Baton"),
        ("baton-profile", "baton-bench", "its format is 'baton-bench'"),
        ("target_itl_ms", "target_itl", "unknown field `target_itl`"),
        ('"step_s": 0.01', '"step_s": -1', "costs.step_s"),
        ('"step_s": 0.01,', '"step_s": 0.01', "line 11"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, old, new, problem):
    (file := tmp_path / "bad.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(SetupError, match=problem):
        read_profile(file)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ((), "Give latency targets"),
        ((*LOAD, "--attainment", "101"), "like 99% or 0.99"),
        ((*LOAD, "--cost-error", "much"), "below 100%"),
        ((*LOAD, "--num-workers", 2, "--max-workers", 4), "does not go with --num-workers"),
        ((*LOAD, "--result-filename", "profile.json"), "would replace profile.json"),
        ((*LOAD, "--random-input-len", 5000), "No number of workers can serve 90%"),
        ((*LOAD, "--goodput", "ttft:160", "--max-workers", 1), "No count up to 1 serves 90%"),
        (("--num-workers", 2, *LOAD[:4]), "Give latency targets"),
        (("--num-workers", 2, *LOAD[4:]), "Describe the load"),
        (("--num-workers", 2, *LOAD, "--set", "max_seqs=3"), "Did you mean max_num_seqs"),
        (("--num-workers", 2, *LOAD, "--set", "decode.block-size=0"), "Bad value '0'"),
        (("--num-workers", 2, *LOAD, "--kv-bandwidth", "10Gb"), "like 1GB or 25Gbit"),
        (("--num-workers", 2, *LOAD, "--random-input-len", 5000), "--set max_model_len=N"),
        (("--num-workers", 2, *LOAD, "--dataset-path", "prompts.jsonl"), "needs a trace"),
        (("--num-workers", 2, *LOAD, "--save-profile", "other.json"), "does not go with --profile"),
    ],
)
def test_bad_flags_are_one_clear_line(profile, tmp_path, monkeypatch, flags, problem):
    write_profile(tmp_path / "profile.json", profile)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    monkeypatch.chdir(tmp_path)
    result = forked.run("plan", "--profile", "profile.json", *flags)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
    assert problem in result.stderr


async def test_expert_parallelism_is_refused_by_name(servers, tmp_path):
    model = str(write_checkpoint(tmp_path, "mixtral"))
    gateway = await formed(servers, *await servers.group("decode", model=model), model=model)
    with pytest.raises(SetupError, match="--enable-expert-parallel"):
        await measure(f"{gateway.url}/v1", None)
